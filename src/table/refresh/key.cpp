#include "table/refresh/key.hpp"

#include "engine/run.hpp"
#include "pg/ddl/ddl.hpp"
#include "table/rollups/partitioning.hpp"

namespace trickle::table {

namespace {

plan::Key declared_key(const Definition &definition, const plan::Stage &root) {
    plan::Key key{{}, true};
    for (const char *name : definition.key) {
        const char **found =
            std::find_if(root.names.begin(), root.names.end(), [&](const char *n) { return strcmp(n, name) == 0; });
        if (found == root.names.end())
            ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
                    errmsg("key column \"%s\" is not a column of the query", name),
                    errhint("Name the columns as the select list does. Letter case matters."));
        key.columns.push_back(static_cast<int>(found - root.names.begin()));
    }
    return key;
}

/// A table keeps the key that it has, since foreign keys and the ids of syncs rest on it.
bool keeps_wider_key(Oid table, const plan::Circuit &circuit) {
    pg::Vector<int> columns = locating_columns(circuit);
    if (!OidIsValid(table) || pg::live_columns(table).size() != circuit.root().columns.size())
        return false;
    std::optional<engine::Locator> locator = engine::find_locator(table, columns);
    return locator && (locator->is_hashed || OidIsValid(get_index_constraint(locator->index)));
}

/// A frozen row and a live one can stem from the same row of a source, and no unique index spans partitions.
void add_to_key(const Definition &definition, plan::Circuit &circuit, int column) {
    if (!circuit.key || circuit.key->columns.contains(column) || column >= circuit.root().columns.size())
        return;
    if (!definition.key.empty())
        ereport(ERROR, errcode(ERRCODE_INVALID_TABLE_DEFINITION),
                errmsg("the key must include column \"%s\"", circuit.root().names[column]),
                errhint("Add the columns by which the table is frozen or partitioned to its key."));
    circuit.key = plan::Key{circuit.key->columns.copy(), false};
    circuit.key->columns.push_back(column);
}

} // namespace

void choose_key(const Definition &definition, plan::Circuit &circuit, const plan::Confinement *confinement) {
    if (!definition.key.empty())
        circuit.key = declared_key(definition, circuit.root());
    // A rollup's key needs the columns that divide it anyway.
    else if (circuit.smallest_key && !definition.frozen && !definition.partition_width &&
             !std::ranges::equal(locating_columns(circuit), circuit.smallest_key->columns) &&
             !keeps_wider_key(definition.table, circuit))
        circuit.key = circuit.smallest_key;
    pg::each_node(confinement ? confinement->key : nullptr, [&](Node *node, int) {
        if (IsA(node, Var))
            add_to_key(definition, circuit, castNode(Var, node)->varattno - 1);
    });
    if (definition.partition_width)
        add_to_key(definition, circuit, partition_column(definition.table));
}

pg::Vector<int> locating_columns(const plan::Circuit &circuit) {
    return circuit.key ? circuit.key->columns : engine::whole_row(circuit.root().columns.size());
}

} // namespace trickle::table
