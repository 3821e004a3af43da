#include "table/storage.hpp"

#include "engine/arrangement.hpp"
#include "feed/subscribe.hpp"
#include "pg/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/snapshots.hpp"
#include "plan/explain.hpp"

extern "C" {
#include "catalog/pg_constraint.h"
#include "utils/ruleutils.h"
}

namespace trickle::table {

namespace {

struct PrimaryKey {
    Oid constraint = InvalidOid;
    Bitmapset *columns = nullptr;
};

PrimaryKey primary_key_of(Oid table) {
    PrimaryKey key;
    for (int member : pg::members(get_primary_key_attnos(table, true, &key.constraint)))
        key.columns = bms_add_member(key.columns, member + FirstLowInvalidHeapAttributeNumber);
    return key;
}

pg::Vector<Form_pg_attribute> columns_of(Oid table_oid) {
    Relation table = table_open(table_oid, AccessShareLock);
    pg::Vector<Form_pg_attribute> columns = pg::live_columns(table);
    table_close(table, NoLock);
    return columns;
}

pg::Vector<Arrangement> replace_arrangements(const Compiled &compiled, int64 table_rows) {
    Oid table = compiled.definition.table;
    int64 generation = 1;
    for (const Arrangement &old : arrangements_of(table)) {
        generation = old.generation + 1;
        if (old.relation != table)
            pg::drop_object(RelationRelationId, old.relation);
    }
    remove_arrangements(table);

    pg::Vector<Arrangement> arrangements;
    for (const plan::Stage *stage : compiled.circuit().stages) {
        Oid relation = stage == &compiled.circuit().root() ? table : engine::create_arrangement(*stage, table);
        Arrangement arrangement{stage->number, relation, plan::kind_name(*stage), generation};
        arrangement.rows = relation == table ? table_rows : 0;
        store_arrangement(table, arrangements.push_back(arrangement));
    }
    return arrangements;
}

/// Writes only the rows that differ, so that users' triggers and foreign keys see no more than that.
/// Returns false, having written nothing, if the table's rows cannot be found one by one.
bool try_difference(engine::Program &program, engine::Run &run, int64 table_rows) {
    engine::Locator &stored = program.storage.back();
    std::optional<engine::Locator> locator = engine::find_locator(stored.table, locating_columns(program.circuit));
    // With no index, each deletion would scan the table.
    if (table_rows == 0 || !locator || (table_rows > 1 && !OidIsValid(locator->index)))
        return false;
    stored = *locator;
    ErrorData *error = pg::attempt([&] { run.recompute(program.circuit.root()); });
    if (error && error->sqlerrcode != pg::contents_diverged)
        ReThrowError(error);
    return error == nullptr;
}

} // namespace

List *column_definitions(const Query *query) {
    List *columns = NIL;
    for (TargetEntry *entry : pg::each<TargetEntry>(query->targetList)) {
        if (entry->resjunk)
            continue;
        pg::ColumnType type = pg::ColumnType::of(pg::node(entry->expr));
        if (!OidIsValid(type.collation) && type_is_collatable(type.type))
            ereport(ERROR, errcode(ERRCODE_INDETERMINATE_COLLATION),
                    errmsg("could not determine the collation of column \"%s\"", entry->resname),
                    errhint("Add a COLLATE clause to it."));
        for (const ColumnDef *earlier : pg::each<ColumnDef>(columns))
            if (strcmp(earlier->colname, entry->resname) == 0)
                ereport(ERROR, errcode(ERRCODE_DUPLICATE_COLUMN),
                        errmsg("the query has two columns named \"%s\"", entry->resname),
                        errhint("Give each a name of its own with AS."));
        columns = lappend(columns, pg::column_definition(entry->resname, type));
    }
    return columns;
}

bool has_query_columns(Oid table, const Query *query) {
    if (!engine::has_columns(table, pg::types_of(pg::outputs_of(query)).span()))
        return false;
    // A column that is dropped and added again comes last, where it would take another one's values.
    pg::Vector<Form_pg_attribute> present = columns_of(table);
    std::span<ColumnDef *> wanted = pg::each<ColumnDef>(column_definitions(query));
    for (int i = 0; i < present.size(); i++)
        for (const ColumnDef *other : wanted)
            if (other != wanted[i] && namestrcmp(&present[i]->attname, other->colname) == 0)
                return false;
    return true;
}

void fit_columns(Oid table, const Query *query) {
    std::span<ColumnDef *> wanted = pg::each<ColumnDef>(column_definitions(query));
    pg::Vector<Form_pg_attribute> present = columns_of(table);
    auto [stale, missing] =
        std::mismatch(present.begin(), present.end(), wanted.begin(), wanted.end(),
                      [](Form_pg_attribute column, const ColumnDef *other) {
                          return namestrcmp(&column->attname, other->colname) == 0 && !column->attgenerated &&
                                 pg::ColumnType::of(column) ==
                                     pg::ColumnType{other->typeName->typeOid, other->typeName->typemod, other->collOid};
                      });
    for (; stale != present.end(); ++stale) {
        const char *name = NameStr((*stale)->attname);
        ereport(
            NOTICE, errmsg("dropping column \"%s\" of stream table \"%s\"", name, get_rel_name(table)),
            errdetail("Its indexes, constraints and grants go with it, even if the query has a column of that name."),
            errhint("Columns are kept up to the first one whose name or type differs from the query's."));
        pg::run_sql("ALTER TABLE %s DROP %s", pg::qualified_name(table), quote_identifier(name));
    }
    if (missing == wanted.end())
        return;

    // A domain may forbid the nulls that a new column starts with, so the rows, which are stale, go first.
    pg::push_statement_snapshot();
    engine::Writer writer(table);
    writer.clear();
    writer.finish();
    PopActiveSnapshot();
    for (; missing != wanted.end(); ++missing) {
        const ColumnDef *column = *missing;
        pg::run_sql(
            "ALTER TABLE %s ADD %s %s %s", pg::qualified_name(table), quote_identifier(column->colname),
            format_type_extended(column->typeName->typeOid, column->typeName->typemod, FORMAT_TYPE_TYPEMOD_GIVEN),
            OidIsValid(column->collOid) ? psprintf("COLLATE %s", generate_collation_name(column->collOid)) : "");
    }
}

void subscribe_to_sources(const Compiled &compiled) {
    pg::Vector<feed::Interest> interests;
    run_as_table(compiled.definition, [&] {
        pg::check_permissions(compiled.circuit().permissions);
        for (const plan::Source &source : compiled.circuit().sources) {
            bool uses_triggers = !compiled.upstream.contains(source.table);
            if (uses_triggers && pg_class_aclcheck(source.table, GetUserId(), ACL_TRIGGER) != ACLCHECK_OK)
                ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                        errmsg("permission denied to capture the changes of table \"%s\"", get_rel_name(source.table)),
                        errhint("Grant TRIGGER on it to the stream table's owner."));
            interests.push_back({source.table, source.columns, uses_triggers});
        }
    });
    feed::subscribe(compiled.definition.table, interests.span());
    scheduler_hooks.tables_changed();
}

void leave_old_sources(const Compiled &compiled) {
    pg::Vector<Oid> sources;
    for (const plan::Source &source : compiled.circuit().sources)
        sources.push_back(source.table);
    feed::end_subscriptions(compiled.definition.table, sources.span());
}

void drop_old_key(const Compiled &compiled, State &state) {
    Oid table = compiled.definition.table;
    const std::optional<plan::Key> &key = compiled.circuit().key;
    pg::Vector<Form_pg_attribute> columns = columns_of(table);
    Bitmapset *wanted = nullptr;
    for (int column : key && key->is_primary ? key->columns : pg::Vector<int>())
        wanted = bms_add_member(wanted, columns[column]->attnum);

    PrimaryKey old = primary_key_of(table);
    std::optional<engine::Locator> kept = engine::find_locator(table, locating_columns(compiled.circuit()));
    bool is_reordered = bms_equal(old.columns, state.own_key_columns) && OidIsValid(old.constraint) &&
                        (!kept || kept->index != get_constraint_index(old.constraint));
    if ((is_reordered || !bms_equal(state.own_key_columns, wanted)) && !bms_is_empty(state.own_key_columns)) {
        pg::run_as_extension_owner([&] {
            const char *name = pg::qualified_name(table);
            if (bms_equal(old.columns, state.own_key_columns))
                pg::run_sql("ALTER TABLE %s DROP CONSTRAINT %s", name,
                            quote_identifier(get_constraint_name(old.constraint)));
            pg::run_sql("ALTER TABLE %s REPLICA IDENTITY FULL", name);
            Bitmapset *still_in_key = primary_key_of(table).columns;
            for (Form_pg_attribute column : columns)
                if (bms_is_member(column->attnum, state.own_key_columns) &&
                    !bms_is_member(column->attnum, still_in_key))
                    pg::run_sql("ALTER TABLE %s ALTER %s DROP NOT NULL", name,
                                quote_identifier(NameStr(column->attname)));
        });
        state.own_key_columns = nullptr;
        kept = engine::find_locator(table, locating_columns(compiled.circuit()));
    }
    for (Oid index : engine::hash_indexes(table))
        if (!kept || kept->index != index || (wanted && !OidIsValid(primary_key_of(table).constraint)))
            pg::drop_object(RelationRelationId, index);
}

void add_key(const Compiled &compiled, State &state) {
    Oid table = compiled.definition.table;
    const std::optional<plan::Key> &key = compiled.circuit().key;
    pg::Vector<int> columns = locating_columns(compiled.circuit());
    if (key && key->is_primary && !OidIsValid(primary_key_of(table).constraint)) {
        // Setting NOT NULL calls the functions in the table's check constraints, so the owner must do that part.
        // The rest takes CREATE on the schema, which an owner may lack.
        run_as_table(compiled.definition, [&] {
            StringInfo actions = makeStringInfo();
            for (int column : columns)
                appendStringInfo(actions, "%sALTER %s SET NOT NULL", actions->len > 0 ? ", " : "",
                                 engine::column_list(table, {column}));
            pg::run_sql("ALTER TABLE %s %s", pg::qualified_name(table), actions->data);
        });
        pg::run_as_extension_owner([&] {
            pg::run_sql("ALTER TABLE %s ADD PRIMARY KEY (%s), REPLICA IDENTITY DEFAULT", pg::qualified_name(table),
                        engine::column_list(table, columns));
        });
        state.own_key_columns = primary_key_of(table).columns;
    }
    if (!engine::find_locator(table, columns))
        engine::create_hash_index(table, columns);
}

pg::Vector<engine::StageActivity> reinitialize(Compiled &compiled, State &state) {
    Oid table = compiled.definition.table;
    const plan::Circuit &circuit = compiled.circuit();
    if (!has_query_columns(table, stored_query(compiled.definition)))
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("stream table \"%s\" no longer has the columns of its query", get_rel_name(table)),
                errhint("Call trickle.repair_stream_table() to restore them."));
    // Such a query is refused when it is given, but a view or a function in it can be replaced afterwards.
    if (const plan::Stage *stage = circuit.recompute_stage();
        stage && compiled.definition.mode == RefreshMode::Differential && !compiled.is_bypassed)
        ereport(WARNING, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("stream table \"%s\" now needs FULL refreshes, because of %s", get_rel_name(table),
                       stage->recompute.cause),
                errhint("Undo the change to what its query uses, or set its refresh mode to AUTO."));
    drop_old_key(compiled, state);
    // The count on record is wrong if the rows were changed by hand.
    int64 table_rows = 0;
    engine::scan_table(table, [&](engine::Row) { table_rows++; });

    // The program is stale from here on, in every backend; this copy serves only to fill.
    CacheInvalidateRelcacheByRelid(table);
    engine::Program program{circuit};
    for (const Arrangement &arrangement : replace_arrangements(compiled, table_rows))
        program.storage.push_back({arrangement.relation});
    engine::Run run(program);
    for (const plan::Stage *stage : circuit.stages) {
        pg::see_own_writes();
        Oid relation = program.storage[stage->number].table;
        if (relation != table || !try_difference(program, run, table_rows))
            run.fill(*stage);
        if (relation == table)
            add_key(compiled, state);
        else
            engine::index_arrangement(circuit, *stage, relation);
        analyze(compiled.definition, relation);
    }
    return run.finish();
}

void analyze(const Definition &definition, Oid relation) {
    if (!ConditionalLockRelationOid(relation, ShareUpdateExclusiveLock))
        return;
    auto run = [&] { pg::run_sql("ANALYZE %s", pg::qualified_name(relation)); };
    run_as_table(definition, [&] {
        // Functions in users' indexes may rely on the search path. The owner cannot name an arrangement.
        ErrorData *error = pg::attempt([&] { relation == definition.table ? run() : pg::run_as_extension_owner(run); });
        if (error)
            ereport(WARNING, errcode(error->sqlerrcode),
                    errmsg("could not analyze table \"%s\": %s", get_rel_name(relation), error->message),
                    errhint("The refresh goes on. Queries on the table may get worse plans until it is analyzed."));
    });
}

} // namespace trickle::table
