#include "table/refresh/storage.hpp"

#include "engine/storage/arrangement.hpp"
#include "feed/consumers/subscribe.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/session/snapshots.hpp"
#include "plan/explain.hpp"
#include "plan/dependencies/relations.hpp"
#include "table/definition/columns.hpp"
#include "table/definition/guard.hpp"
#include "table/definition/rule.hpp"
#include "table/refresh/routes.hpp"
#include "table/refresh/shared.hpp"
#include "plan/dependencies/fingerprint.hpp"
#include "table/rollups/partitioning.hpp"
#include "table/rollups/target.hpp"
#include "table/refresh/key.hpp"

extern "C" {
#include "catalog/pg_constraint.h"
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

pg::Vector<Arrangement> replace_arrangements(const Compiled &compiled, int64 table_rows) {
    Oid table = compiled.definition.table;
    int64 generation = 1;
    for (const Arrangement &old : arrangements_of(table))
        generation = old.generation + 1;
    drop_arrangements(table);

    pg::Vector<Arrangement> arrangements;
    for (const plan::Stage *stage : compiled.circuit().stages) {
        Oid relation = stage == &compiled.circuit().root() ? table : engine::create_arrangement(*stage, table);
        Arrangement arrangement{table, stage->number, relation, plan::kind_name(*stage), generation};
        arrangement.rows = relation == table ? table_rows : 0;
        store_arrangement(arrangements.push_back(arrangement));
    }
    return arrangements;
}

void rebuild_indexes(Oid table) {
    for (Oid holder : holders_of_rows(table))
        pg::run_sql("REINDEX TABLE %s", pg::qualified_name(holder));
}

/// Writes only the rows that differ, so that users' triggers and foreign keys see no more than that.
void write_difference(engine::Program &program, engine::Run &run, int64 table_rows) {
    const plan::Circuit &circuit = program.circuit;
    engine::Locator &stored = program.storage.back();
    pg::Vector<int> columns = locating_columns(circuit);
    // With no index, each deletion would scan the table.
    bool lacks_key = columns.empty() && table_rows > 1;
    if (lacks_key)
        columns = engine::whole_row(circuit.root().columns.size());
    std::optional<engine::Locator> locator = engine::find_locator(stored.table, columns);
    // The old rows need not fit the new primary key, so until that is there they are found by their hash.
    bool is_provisional =
        !locator &&
        (lacks_key || (circuit.key && circuit.key->is_primary && !OidIsValid(primary_key_of(stored.table).constraint)));
    stored = locator ? *locator
                     : engine::Locator{stored.table, engine::create_hash_index(stored.table, columns), columns, true};

    ErrorData *error = pg::attempt([&] { run.recompute(circuit.root()); });
    if (error && error->sqlerrcode != pg::contents_diverged)
        ReThrowError(error);
    // The row that it could not find is one that it has just read, so the index is damaged.
    if (error) {
        rebuild_indexes(stored.table);
        pg::see_own_writes();
        run.recompute(circuit.root());
    }
    if (is_provisional)
        pg::drop_relation(stored.index);
}

} // namespace

bool takes_long(const plan::Circuit &circuit) {
    int64 room = int64{16} * BLCKSZ;
    for (Oid relation : circuit.relations)
        if (char kind = get_rel_relkind(relation);
            kind == RELKIND_FOREIGN_TABLE || (RELKIND_HAS_STORAGE(kind) && (room -= pg::table_size(relation)) < 0))
            return true;
    return !plan::meaning_of(circuit.query).functions.empty();
}

void subscribe_to_sources(const Compiled &compiled) {
    pg::Vector<plan::Source> tables;
    run_as_table(compiled.definition, [&] {
        pg::check_permissions(compiled.circuit().permissions);
        for (const plan::Source &source : compiled.circuit().sources) {
            // As in a query, the privilege on a parent does for its partitions and children.
            if (!compiled.upstream.contains(source.table) &&
                pg_class_aclcheck(source.table, GetUserId(), ACL_TRIGGER) != ACLCHECK_OK)
                ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                        errmsg("permission denied to capture the changes of table \"%s\"", get_rel_name(source.table)),
                        errhint("Grant TRIGGER on it to the stream table's owner."));
            for (Oid table : source.tables)
                plan::add_source(
                    tables, {table, false, pg::set_of(plan::columns_in(source, table).value_or(pg::Vector<int>()))});
        }
    });
    pg::Vector<feed::Interest> interests;
    for (const plan::Source &table : tables)
        interests.push_back({table.table, table.columns,
                             compiled.upstream.contains(table.table) || is_shared_arrangement(table.table)
                                 ? feed::Method::Refresh
                                 : feed::Method::Trigger});
    for (const plan::Source &source : compiled.circuit().sources) {
        feed::Method method = source.with_children ? feed::method_for_new(source.tables.span()) : feed::Method::Trigger;
        for (Oid table : source.with_children ? source.tables : pg::Vector<Oid>()) {
            feed::Interest *interest = std::ranges::lower_bound(interests, table, {}, &feed::Interest::source);
            interest->method = method;
            interest->parent = source.table;
        }
    }
    for (int i = 0; i < compiled.routes.size(); i++) {
        const plan::Source &source = compiled.circuit().sources[i];
        for (Oid table :
             compiled.routes[i].empty() || compiled.upstream.contains(source.table) ? pg::Vector<Oid>() : source.tables)
            if (std::ranges::count_if(compiled.circuit().sources, [&](const plan::Source &other) {
                    return std::ranges::binary_search(other.tables, table);
                }) == 1)
                std::ranges::lower_bound(interests, table, {}, &feed::Interest::source)->route =
                    route_in(compiled.routes[i], source, table);
    }
    feed::subscribe(compiled.definition.table, interests.span(), takes_long(compiled.circuit()));
    guard(compiled.definition.table);
    worker::survey_at_commit();
}

void leave_old_sources(const Compiled &compiled) {
    pg::Vector<Oid> tables;
    for (const Partition &partition : compiled.partitions)
        tables.push_back(partition.table);
    std::ranges::sort(tables);
    end_subscriptions(compiled.definition.table, tables.span());
}

void drop_old_key(const Compiled &compiled, State &state) {
    Oid table = compiled.definition.table;
    const std::optional<plan::Key> &key = compiled.circuit().key;
    pg::Vector<Form_pg_attribute> columns = pg::live_columns(table);
    Bitmapset *wanted = nullptr;
    for (int column : key && key->is_primary ? key->columns : pg::Vector<int>())
        wanted = bms_add_member(wanted, columns[column]->attnum);

    PrimaryKey old = primary_key_of(table);
    // A dump does not say who added the key.
    if (state.is_restored && bms_equal(old.columns, wanted))
        state.own_key_columns = wanted;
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
            pg::drop_relation(index);
}

void add_key(const Compiled &compiled, State &state) {
    Oid table = compiled.definition.table;
    const std::optional<plan::Key> &key = compiled.circuit().key;
    pg::Vector<int> columns = locating_columns(compiled.circuit());
    auto add_primary_key = [&] {
        // Setting NOT NULL calls the functions in the table's check constraints, so the owner must do that part.
        // The rest takes CREATE on the schema, which an owner may lack.
        run_as_table(compiled.definition, [&] {
            auto action = [&](int column) {
                return psprintf("ALTER %s SET NOT NULL", engine::column_list(table, {column}));
            };
            pg::run_sql("ALTER TABLE %s %s", pg::qualified_name(table), pg::joined(columns, action));
        });
        pg::run_as_extension_owner([&] {
            pg::run_sql("ALTER TABLE %s ADD PRIMARY KEY (%s), REPLICA IDENTITY DEFAULT", pg::qualified_name(table),
                        engine::column_list(table, columns));
        });
        state.own_key_columns = primary_key_of(table).columns;
    };
    // Rows that froze under another query need not fit it.
    if (key && key->is_primary && !OidIsValid(primary_key_of(table).constraint))
        compiled.horizon &&compiled.definition.key.empty() ? static_cast<void>(pg::attempt_on_data(add_primary_key))
                                                           : add_primary_key();
    index_for_ranges(compiled);
    if (!engine::find_locator(table, columns))
        engine::create_hash_index(table, columns);
}

void rebuild_stages(const Compiled &compiled) {
    Oid table = compiled.definition.table;
    const plan::Circuit &circuit = compiled.circuit();
    Arrangement own = arrangements_of(table).back();
    CacheInvalidateRelcacheByRelid(table);
    engine::Program program{circuit};
    pg::Vector<Arrangement> arrangements = replace_arrangements(compiled, own.rows);
    for (const Arrangement &arrangement : arrangements)
        program.storage.push_back({arrangement.relation});
    engine::Run run(program);
    for (const plan::Stage *stage : circuit.stages.span().first(circuit.stages.size() - 1)) {
        pg::see_own_writes();
        run.fill(*stage);
        engine::index_arrangement(circuit, *stage, program.storage[stage->number].table);
        analyze(compiled.definition, program.storage[stage->number].table);
    }
    pg::Vector<engine::StageActivity> activity = run.finish();
    for (Arrangement &arrangement : arrangements) {
        arrangement.rows += activity[arrangement.stage].rows.inserted;
        arrangement.latest_refresh = own.latest_refresh;
        arrangement.last_time = arrangement.total_time =
            static_cast<double>(activity[arrangement.stage].microseconds) / 1000;
        if (arrangement.relation == table)
            std::tie(arrangement.changes_in, arrangement.deltas_out, arrangement.last_time, arrangement.total_time) =
                std::tie(own.changes_in, own.deltas_out, own.last_time, own.total_time);
        store_arrangement(arrangement);
    }
}

pg::Vector<engine::StageActivity> reinitialize(Compiled &compiled, State &state) {
    Oid table = compiled.definition.table;
    const plan::Circuit &circuit = compiled.circuit();
    if (!compiled.subscriber && !has_query_columns(table, stored_query(table)))
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("stream table \"%s\" no longer has the columns of its query", get_rel_name(table)),
                errhint("Call trickle.repair_stream_table() to restore them."));
    // Such a query is refused when it is given, but a view or a function in it can be replaced afterwards.
    if (const plan::Stage *stage = circuit.recompute_stage();
        stage && compiled.definition.must_be_incremental() && !compiled.is_bypassed)
        ereport(WARNING, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("stream table \"%s\" now needs FULL refreshes, because of %s", get_rel_name(table),
                       stage->recompute.cause),
                errhint("Undo the change to what its query uses, or set its refresh mode to AUTO."));
    drop_old_key(compiled, state);
    if (compiled.may_be_out_of_order(state))
        rebuild_indexes(table);
    // The count on record is wrong if the rows were changed by hand.
    int64 table_rows = 0;
    auto count = [&](engine::Row) { table_rows++; };
    const engine::Target *target = compiled.program.target;
    target ? target->scan(count) : engine::scan_table(table, count);

    // The program is stale from here on, in every backend; this copy serves only to fill.
    CacheInvalidateRelcacheByRelid(table);
    engine::Program program{.circuit = circuit, .target = target};
    for (const Arrangement &arrangement : replace_arrangements(compiled, table_rows))
        program.storage.push_back({arrangement.relation});
    engine::Run run(program);
    for (const plan::Stage *stage : circuit.stages) {
        pg::see_own_writes();
        Oid relation = program.storage[stage->number].table;
        if (relation == table && table_rows > 0)
            write_difference(program, run, table_rows);
        else if (relation == table && target)
            run.recompute(*stage);
        else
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
    // That would read all its history. Autovacuum sees to each partition.
    if (get_rel_relkind(relation) == RELKIND_PARTITIONED_TABLE ||
        !ConditionalLockRelationOid(relation, ShareUpdateExclusiveLock))
        return;
    auto run = [&] { pg::run_sql("ANALYZE %s", pg::qualified_name(relation)); };
    run_as_table(definition, [&] {
        // Functions in users' indexes may rely on the search path. The owner cannot name an arrangement.
        ErrorData *error = pg::attempt([&] {
            relation == definition.table && !is_shared_arrangement(relation) ? run() : pg::run_as_extension_owner(run);
        });
        if (error)
            ereport(WARNING, errcode(error->sqlerrcode),
                    errmsg("could not analyze table \"%s\": %s", get_rel_name(relation), error->message),
                    errhint("The refresh goes on. Queries on the table may get worse plans until it is analyzed."));
    });
}

} // namespace trickle::table
