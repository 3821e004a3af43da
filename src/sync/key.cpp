#include "sync/key.hpp"

#include "relay/selection.hpp"
#include "table/compiled.hpp"

extern "C" {
#include "catalog/pg_index.h"
#include "catalog/pg_inherits.h"
}

namespace trickle::sync {

namespace {

int index_of(const relay::Table &table, const relay::Column *column) {
    return static_cast<int>(column - table.columns.begin());
}

pg::Vector<Key> unique_keys(const relay::Table &table) {
    pg::Vector<Key> keys;
    if (std::optional<Key> natural = natural_key(table))
        keys.push_back(*natural);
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
            Key &key = keys.push_back({.may_be_null = index.indnullsnotdistinct});
            for (int16 number : std::span(&index.indkey.values[0], index.indnkeyatts))
                key.columns.push_back(table.find_column(number) ? index_of(table, table.find_column(number)) : -1);
        });
    return keys;
}

} // namespace

std::optional<Key> natural_key(const relay::Table &table) {
    Key key;
    for (AttrNumber number : table.key)
        key.columns.push_back(index_of(table, table.find_column(number)));
    if (!table.key.empty())
        return key;
    if (!table::find_definition(table.root))
        return std::nullopt;
    const std::optional<plan::Key> &proven = table::compile(table.root).circuit().key;
    // The shape may be that of an earlier query.
    auto is_there = [&](int column) { return column < table.columns.size() && table.columns[column].is_published; };
    if (!proven || !std::ranges::all_of(proven->columns, is_there))
        return std::nullopt;
    return Key{proven->columns.copy(), !proven->is_primary};
}

Key named_key(const relay::Table &table, const pg::Vector<const char *> &names) {
    Key key;
    for (const char *name : names)
        key.columns.intern(index_of(table, &relay::column_named(name, table)));
    bool is_proven = false;
    for (const Key &unique : unique_keys(table))
        if (std::ranges::all_of(unique.columns, [&](int column) { return key.columns.contains(column); })) {
            is_proven = true;
            key.may_be_null |= unique.may_be_null;
        }
    if (!is_proven)
        ereport(ERROR, errcode(ERRCODE_INVALID_COLUMN_REFERENCE),
                errmsg("nothing makes the key of table %s unique", table.name),
                errhint("Give those columns a unique index that is not deferrable, or a stream table that key."));
    return key;
}

} // namespace trickle::sync
