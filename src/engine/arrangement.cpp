#include "engine/arrangement.hpp"

#include "engine/fold.hpp"
#include "pg/ddl.hpp"
#include "pg/roles.hpp"
#include "plan/block.hpp"

namespace trickle::engine {

namespace {

bool is_fold(const plan::Stage &stage) {
    return stage.kind == plan::Stage::Kind::Fold;
}

pg::Vector<int> locating_columns(const plan::Stage &stage) {
    return is_fold(stage) ? pg::Vector<int>{stage.columns.size()} : whole_row(stage.columns.size());
}

/// The first column of each way in which other stages look up this one's rows.
pg::Vector<int> join_columns(const plan::Circuit &circuit, const plan::Stage &stage) {
    pg::Vector<int> columns;
    for (const plan::Stage *reader : circuit.stages)
        for (const plan::Block &block : reader->input)
            for (int input = 0; input < block.inputs.size(); input++)
                if (block.inputs[input].stage == &stage)
                    for (const Bitmapset *lookup : plan::lookup_columns(block, input))
                        columns.intern(bms_next_member(lookup, -1) - 1);
    return columns;
}

} // namespace

Oid create_arrangement(const plan::Stage &stage, Oid parent) {
    List *columns = NIL;
    for (pg::ColumnType type : arrangement_columns(stage))
        columns = lappend(columns, pg::column_definition(psprintf("c%d", list_length(columns) + 1), type));
    if (is_fold(stage))
        list_nth_node(ColumnDef, columns, stage.columns.size())->is_not_null = true;
    // Groups are updated again and again, which is far cheaper when there is room on their page.
    List *options = is_fold(stage) ? list_make1(pg::storage_option("fillfactor", "70")) : NIL;
    Oid table = pg::create_private_relation("arrangement", parent, DEPENDENCY_AUTO, columns, RELKIND_RELATION,
                                            pg::owner_of(parent), options);
    pg::run_as_extension_owner([&] { pg::run_sql("ALTER TABLE %s REPLICA IDENTITY FULL", pg::qualified_name(table)); });
    return table;
}

void index_arrangement(const plan::Circuit &circuit, const plan::Stage &stage, Oid table) {
    auto create_index = [&](const char *method, const pg::Vector<int> &columns) {
        pg::run_as_extension_owner([&] {
            pg::run_sql("CREATE INDEX ON %s USING %s (%s)", pg::qualified_name(table), method,
                        column_list(table, columns));
        });
    };
    if (is_fold(stage))
        create_index("btree", locating_columns(stage));
    else if (!stage.columns.empty())
        create_hash_index(table, locating_columns(stage));

    for (int column : join_columns(circuit, stage)) {
        // A B-tree cannot hold a long value.
        Oid type = stage.columns[column].type;
        if (get_typlen(type) > 0 && OidIsValid(GetDefaultOpClass(type, BTREE_AM_OID)))
            create_index("btree", {column});
        else if (OidIsValid(lookup_type_cache(type, TYPECACHE_HASH_PROC)->hash_proc))
            create_index("hash", {column});
    }
}

std::optional<Locator> locate_arrangement(const plan::Stage &stage, Oid table) {
    return has_columns(table, arrangement_columns(stage).span()) ? find_locator(table, locating_columns(stage))
                                                                 : std::nullopt;
}

bool has_columns(Oid table_oid, std::span<const pg::ColumnType> types) {
    Relation table = try_table_open(table_oid, AccessShareLock);
    if (table == nullptr)
        return false;
    pg::Vector<Form_pg_attribute> columns = pg::live_columns(table);
    table_close(table, NoLock);
    return std::equal(
        columns.begin(), columns.end(), types.begin(), types.end(), [](Form_pg_attribute column, pg::ColumnType type) {
            return column->atttypid == type.type && column->attcollation == type.collation && !column->attgenerated;
        });
}

} // namespace trickle::engine
