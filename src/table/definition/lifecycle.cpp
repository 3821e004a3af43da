#include "table/definition/lifecycle.hpp"

#include "feed/consumers/consumer.hpp"
#include "feed/consumers/subscribe.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/courtesy.hpp"
#include "pgq/analyze.hpp"
#include "plan/dependencies/relations.hpp"
#include "table/definition/columns.hpp"
#include "table/output/consumer.hpp"
#include "table/output/contract.hpp"
#include "table/definition/guard.hpp"
#include "table/immediate/immediate.hpp"
#include "table/refresh/failures.hpp"
#include "table/definition/rule.hpp"
#include "table/refresh/storage.hpp"
#include "table/refresh/upstream.hpp"
#include "table/refresh/shared.hpp"
#include "table/rollups/freeze.hpp"
#include "table/rollups/rollup.hpp"
#include "table/fresh/reads.hpp"

namespace trickle::table {

namespace {

void check_mode(const Compiled &compiled) {
    require_mode(compiled);
    const plan::Stage *stage = compiled.circuit().recompute_stage();
    if (stage && compiled.definition.mode == RefreshMode::Auto)
        ereport(NOTICE,
                errmsg("stream table \"%s\" needs FULL refreshes, because of %s",
                       get_rel_name(compiled.definition.table), stage->recompute.cause),
                errhint("trickle.explain_stream_table() shows which part of the query is recomputed."));
}

} // namespace

void establish(const Definition &definition, bool fill, const char *reason_to_refill) {
    refuse_cycle(definition.table);
    const Compiled &compiled = compile(definition.table);
    check_mode(compiled);
    State state = get_state(definition.table);
    if (!fill) {
        subscribe_to_sources(compiled);
        leave_old_sources(compiled);
        drop_old_key(compiled, state);
        add_key(compiled, state);
        state.is_polled = compiled.circuit().is_polled();
        store_state(state);
    } else if (reason_to_refill || compiled.reason_to_reinitialize(state)) {
        Request request{definition.table};
        request.demand = {Action::Reinitialize, reason_to_refill ? reason_to_refill : "its options were changed"};
        refresh(request);
    }
}

void catch_up(Oid table) {
    constexpr int max_rounds = 10;
    constexpr core::Microseconds moment = 20 * core::millisecond;
    for (int round = 0; round < max_rounds && !compile(table).circuit().recompute_stage(); round++)
        if (Request request{table, Upstream::Joined, Initiator::Writer}; refresh(request).microseconds < moment)
            break;
}

void hand_to_writers(const Definition &definition) {
    pg::Vector<pg::RelationLock> locks;
    for (Oid relation : compile(definition.table).written_through)
        locks.push_back({relation, ShareRowExclusiveLock});
    pg::when_free(
        locks.span(), [&] { catch_up(definition.table); },
        [&] {
            store_definition(definition);
            Request request{definition.table, Upstream::Joined, Initiator::Writer};
            refresh(request);
        });
}

bool may_hold_up_users(const Definition &definition, const Query *query) {
    bool is_long = false;
    if (!IsolationUsesXactSnapshot())
        run_as_table(definition, [&] { is_long = takes_long(circuit_for(definition, query)); });
    return is_long;
}

Query *analyze_query(const char *sql) {
    Query *query = pgq::analyze(sql).query;
    if (query == nullptr)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("a stream table's query must be a single SELECT"),
                errhint("Pass one SELECT, TABLE or VALUES statement, without INTO."));
    // The server would refuse to store some of what this refuses, with less to say about it.
    plan::refuse_unless_read_only(query);
    return query;
}

Oid create(RangeVar *name, Query *query, Definition definition, bool initialize, std::optional<PartitionBy> by) {
    if (isAnyTempNamespace(RangeVarGetCreationNamespace(name)))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("a stream table cannot be temporary"),
                errhint("Create it in a permanent schema."));
    // Room on each page lets most updates stay on it, and so leave the indexes alone.
    Oid table = by ? create_partitioned_table(name, column_definitions(query), *by)
                   : pg::create_table(name, column_definitions(query), GetUserId(),
                                      list_make1(pg::storage_option("fillfactor", "80")));
    definition.partition_width = by ? by->width : nullptr;
    definition = as_new(definition, table, query);
    bool fills_first = initialize && definition.is_maintained() && may_hold_up_users(definition, query);
    Definition first = fills_first ? definition.suspended() : definition;
    follow_query(first, query);
    establish(first, initialize, "first fill");
    if (fills_first)
        hand_to_writers(definition);
    fit_loader(definition);
    note_contract(table);
    return table;
}

Definition as_new(Definition definition, Oid table, const Query *query) {
    definition.table = table;
    definition.settings = current_settings();
    definition.settings.append(plan::session_settings_for(query));
    return definition;
}

void follow_query(const Definition &definition, const Query *query) {
    pg::set_full_replica_identity(definition.table);
    store_definition(definition);
    store_rule(definition.table, query);
    guard(definition.table);
    store_state({definition.table});
    if (definition.frozen)
        start_freezing(definition, false);
}

void refill(std::span<const Oid> tables) {
    for (Oid table : tables)
        if (std::optional<State> state = find_state(table); state && !state->data_snapshot) {
            Request request{table};
            request.demand = {Action::Reinitialize, "the type of a column was changed"};
            refresh(request);
        }
}

void require_mode(const Compiled &compiled) {
    const plan::Stage *stage = compiled.circuit().recompute_stage();
    if (stage && compiled.definition.must_be_incremental())
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("cannot refresh this query differentially, because of %s", stage->recompute.cause),
                errhint("Use refresh mode AUTO, which recomputes that part of the query."));
}

void repair(Oid table, Initiator initiator, bool records_failure) {
    lock_with_upstream(table);
    const Query *query = stored_query(table);
    pg::Vector<Oid> filled;
    Checks checks;
    if (initiator == Initiator::Manual && !has_query_columns(table, query)) {
        filled = filled_tables();
        checks = fit_columns(get_definition(table), query, Naming::AsInQuery);
    }
    // Its fill is for its coordinator to ask for.
    if (get_definition(table).is_external) {
        mend_capture(table, true);
        return;
    }
    Request request{table, initiator == Initiator::Manual ? Upstream::All : Upstream::Scheduled, initiator};
    request.demand = {Action::Reinitialize, "repair"};
    records_failure ? refresh_on_record(request) : refresh(request);
    add_checks(get_definition(table), checks);
    refill(filled.span());
}

bool mend_capture(Oid table, bool is_known_broken) {
    auto is_due_for_fill = [&] {
        return is_known_broken || compile_lazily(table).reason_to_reinitialize(get_state(table));
    };
    if (!is_due_for_fill() && !compile_lazily(table).has_new_partitions(get_state(table)))
        return false;
    lock_with_upstream(table);
    refuse_cycle(table);
    if (is_due_for_fill()) {
        // Even if the cause is undone before the fill, changes may have gone unrecorded meanwhile.
        State state = get_state(table);
        state.fingerprint = 0;
        store_state(state);
        leave_old_sources(compile(table));
    }
    subscribe_to_sources(compile(table));
    return true;
}

void forget(Oid table) {
    discharge(table);
    forget_consumers(table);
    stop_sharing(table);
    feed::remove_consumer(table);
    remove_records(table);
    remove_rollup(table);
    forget_reads(table);
    remove_definition(table);
}

} // namespace trickle::table
