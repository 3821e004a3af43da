#include "relay/schemas/shape.hpp"

#include "pg/ddl/ddl.hpp"

extern "C" {
#include "catalog/pg_index.h"
}

namespace trickle::relay {

namespace {

pg::Vector<FormData_pg_attribute> attributes_of(Oid table, Snapshot snapshot) {
    pg::Vector<FormData_pg_attribute> attributes;
    pg::each_system_row(
        AttributeRelationId, AttributeRelidNumIndexId, Anum_pg_attribute_attrelid, table, snapshot, [&](HeapTuple row) {
            if (const auto &column = pg::form_of<FormData_pg_attribute>(row); column.attnum > 0 && !column.attisdropped)
                memcpy(&attributes.push_back({}), &column, ATTRIBUTE_FIXED_PART_SIZE);
        });
    return attributes;
}

/// Under a deferrable one, two rows can have the same key for a while.
pg::Vector<AttrNumber> key_of(Oid table, Snapshot snapshot) {
    pg::Vector<AttrNumber> primary, identity;
    pg::each_system_row(IndexRelationId, IndexIndrelidIndexId, Anum_pg_index_indrelid, table, snapshot,
                        [&](HeapTuple row) {
                            const auto &index = pg::form_of<FormData_pg_index>(row);
                            if (index.indimmediate && index.indisvalid && (index.indisprimary || index.indisreplident))
                                (index.indisprimary ? primary : identity)
                                    .append(std::span<const int16>(&index.indkey.values[0], index.indnkeyatts));
                        });
    return primary.empty() ? identity : primary;
}

/// Returns whether the table has children that are not partitions.
bool add_leaves(Table &table, Snapshot snapshot) {
    bool has_plain_children = false;
    pg::Vector<Oid> family = {table.root};
    for (int i = 0; i < family.size(); i++) {
        std::optional<FormData_pg_class> member = pg::class_of(family[i], snapshot);
        if (!member || (i > 0 && member->relpersistence == RELPERSISTENCE_TEMP))
            continue;
        has_plain_children |= i > 0 && !member->relispartition;
        for (Oid child : member->relhassubclass ? pg::children_of(family[i], snapshot) : pg::Vector<Oid>())
            family.intern(child);
        if (member->relkind == RELKIND_PARTITIONED_TABLE)
            continue;
        Leaf &leaf = table.leaves.push_back({family[i], {}});
        pg::Vector<FormData_pg_attribute> own =
            i > 0 ? attributes_of(leaf.table, snapshot) : pg::Vector<FormData_pg_attribute>();
        for (const Column &column : table.columns) {
            auto *same = std::ranges::find_if(
                own, [&](const auto &each) { return strcmp(NameStr(each.attname), column.name) == 0; });
            leaf.columns.push_back(same == own.end() ? column.number : same->attnum);
        }
    }
    return has_plain_children;
}

std::optional<Table> read_table(const Root &root, Snapshot snapshot) {
    std::optional<FormData_pg_class> relation = pg::class_of(root.table, snapshot);
    const char *schema = relation ? get_namespace_name(relation->relnamespace) : nullptr;
    if (!relation || schema == nullptr)
        return std::nullopt;
    Table table{root.table, quote_qualified_identifier(schema, NameStr(relation->relname))};
    for (const FormData_pg_attribute &column : attributes_of(root.table, snapshot))
        table.columns.push_back({.number = column.attnum,
                                 .type = column.atttypid,
                                 .name = pstrdup(NameStr(column.attname)),
                                 .type_name = format_type_extended(
                                     column.atttypid, column.atttypmod,
                                     FORMAT_TYPE_TYPEMOD_GIVEN | FORMAT_TYPE_ALLOW_INVALID |
                                         (column.atttypid < FirstNormalObjectId ? 0 : FORMAT_TYPE_FORCE_QUALIFY)),
                                 .is_published = !pg::is_virtual(column) &&
                                                 (!root.published || bms_is_member(column.attnum, root.published))});
    // A parent's key does not hold across its children.
    if (!add_leaves(table, snapshot))
        table.key = key_of(root.table, snapshot);
    if (!std::ranges::all_of(table.key, [&](AttrNumber number) { return table.find_column(number)->is_published; }))
        table.key = {};
    return table;
}

} // namespace

const Column *Table::find_column(int number) const {
    const Column *found = std::ranges::find(columns, number, &Column::number);
    return found == columns.end() ? nullptr : found;
}

const Column *Table::find_column(std::string_view column) const {
    const Column *found = std::ranges::find(columns, column, &Column::name);
    return found == columns.end() ? nullptr : found;
}

const Leaf *Table::find_leaf(Oid table) const {
    const Leaf *found = std::ranges::find(leaves, table, &Leaf::table);
    return found == leaves.end() ? nullptr : found;
}

const Table *Shape::find(Oid root) const {
    const Table *found = std::ranges::find(tables, root, &Table::root);
    return found == tables.end() || found->is_gone ? nullptr : found;
}

const Table *Shape::table_of(Oid leaf) const {
    for (const Table &table : tables)
        if (const Leaf *found = table.find_leaf(leaf); found && !found->is_gone)
            return &table;
    return nullptr;
}

const Table *Shape::namesake_of(const Table &table) const {
    const Table *found = std::ranges::find_if(tables, [&](const Table &other) {
        return other.is_gone != table.is_gone && strcmp(other.name, table.name) == 0;
    });
    return found == tables.end() ? nullptr : found;
}

pg::Vector<Oid> Shape::leaves(bool with_gone) const {
    pg::Vector<Oid> all;
    for (const Table &table : tables)
        for (const Leaf &leaf : table.leaves)
            if (with_gone || !leaf.is_gone)
                all.push_back(leaf.table);
    std::ranges::sort(all);
    return all;
}

Shape read_shape(std::span<const Root> roots, Snapshot snapshot) {
    // Names are quoted the same whatever the session says.
    bool quotes_all = std::exchange(quote_all_identifiers, false);
    Shape shape;
    PG_TRY();
    {
        for (const Root &root : roots)
            if (std::optional<Table> table = read_table(root, snapshot))
                shape.tables.push_back(*table);
    }
    PG_FINALLY();
    { quote_all_identifiers = quotes_all; }
    PG_END_TRY();

    pg::Vector<Oid> leaves = shape.leaves();
    if (const Oid *twice = std::ranges::adjacent_find(leaves); twice != leaves.end())
        ereport(ERROR, errcode(ERRCODE_INVALID_OBJECT_DEFINITION),
                errmsg("table %s would be in the stream twice", pg::qualified_name(*twice)),
                errhint("A table comes with its partitions and children. Name each only once."));
    return shape;
}

} // namespace trickle::relay
