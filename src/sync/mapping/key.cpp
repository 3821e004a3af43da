#include "sync/mapping/key.hpp"

#include "relay/groups/selection.hpp"
#include "table/refresh/compiled.hpp"

extern "C" {
#include "catalog/pg_index.h"
#include "catalog/pg_inherits.h"
}

namespace trickle::sync {

namespace {

int index_of(const relay::Table &table, const relay::Column *column) {
    return static_cast<int>(column - table.columns.begin());
}

pg::Vector<Key> indexed_keys(const relay::Table &table) {
    pg::Vector<Key> keys;
    // A parent's index does not hold across its children.
    if (get_rel_relkind(table.root) == RELKIND_RELATION && find_inheritance_children(table.root, NoLock) != NIL)
        return keys;
    // The transaction that dropped the index may have been ordered since the last look at the catalogs.
    InvalidateCatalogSnapshot();
    pg::each_system_row(
        IndexRelationId, IndexIndrelidIndexId, Anum_pg_index_indrelid, table.root, nullptr, [&](HeapTuple row) {
            const auto &index = pg::form_of<FormData_pg_index>(row);
            if (!index.indisunique || !index.indimmediate || !index.indisvalid ||
                !heap_attisnull(row, Anum_pg_index_indpred, nullptr))
                return;
            // A constraint outlives REINDEX CONCURRENTLY, and its index does not.
            Oid constraint = get_index_constraint(index.indexrelid);
            Key &key =
                keys.push_back({{}, index.indnullsnotdistinct, OidIsValid(constraint) ? constraint : index.indexrelid});
            for (int16 number : std::span(&index.indkey.values[0], index.indnkeyatts))
                key.columns.push_back(table.find_column(number) ? index_of(table, table.find_column(number)) : -1);
        });
    return keys;
}

/// What a stream table's query proves, where that is not its primary key.
std::optional<Key> proven_key(const relay::Table &table) {
    if (!table.key.empty() || !table::find_definition(table.root))
        return std::nullopt;
    const engine::Program &program = table::compile(table.root).program;
    const std::optional<plan::Key> &proven = program.circuit.key;
    // The shape may be that of an earlier query.
    auto is_there = [&](int column) { return column < table.columns.size() && table.columns[column].is_published; };
    if (!proven || !std::ranges::all_of(proven->columns, is_there))
        return std::nullopt;
    return Key{proven->columns.copy(), !proven->is_primary,
               program.storage.empty() ? InvalidOid : program.storage.back().index};
}

/// Returns whether one of the others is within the key.
bool find_unique_index(Key &key, pg::Vector<Key> others) {
    others.keep_if([&](const Key &other) {
        return std::ranges::all_of(other.columns, [&](int column) { return key.columns.contains(column); });
    });
    if (others.empty())
        return false;
    const Key *oldest = std::ranges::min_element(others, {}, &Key::unique_index);
    key.may_be_null = oldest->may_be_null;
    key.unique_index = oldest->unique_index;
    return true;
}

} // namespace

std::optional<Key> default_key(const relay::Table &table) {
    if (table.key.empty())
        return proven_key(table);
    Key key;
    for (AttrNumber number : table.key)
        key.columns.push_back(index_of(table, table.find_column(number)));
    find_unique_index(key, indexed_keys(table));
    key.may_be_null = false;
    return key;
}

Key named_key(const relay::Table &table, const pg::Vector<const char *> &names) {
    Key key;
    for (const char *name : names)
        key.columns.intern(index_of(table, &relay::column_named(name, table)));
    pg::Vector<Key> unique = indexed_keys(table);
    if (std::optional<Key> proven = proven_key(table))
        unique.push_back(*proven);
    if (!find_unique_index(key, unique))
        ereport(ERROR, errcode(ERRCODE_INVALID_COLUMN_REFERENCE),
                errmsg("nothing makes the key of table %s unique", table.name),
                errhint("Give those columns a unique index that is not deferrable, or a stream table that key."));
    return key;
}

} // namespace trickle::sync
