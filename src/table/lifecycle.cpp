#include "table/lifecycle.hpp"

#include "feed/subscribe.hpp"
#include "pg/ddl.hpp"
#include "pg/locks.hpp"
#include "pgq/analyze.hpp"
#include "table/columns.hpp"
#include "table/consumer.hpp"
#include "table/contract.hpp"
#include "table/guard.hpp"
#include "table/immediate.hpp"
#include "table/refresh.hpp"
#include "table/rule.hpp"
#include "table/storage.hpp"
#include "table/upstream.hpp"
#include "feed/consumer.hpp"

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

/// Makes the stored definition take effect. With `fill`, the table is filled if what it holds no longer serves.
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

} // namespace

Query *analyze_query(const char *sql) {
    Query *query = pgq::analyze(sql).query;
    if (query == nullptr)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("a stream table's query must be a single SELECT"),
                errhint("Pass one SELECT, TABLE or VALUES statement, without INTO."));
    // The server would refuse to store some of what this refuses, with less to say about it.
    plan::refuse_unless_read_only(query);
    return query;
}

Oid create(RangeVar *name, Query *query, Definition definition, bool initialize) {
    if (isAnyTempNamespace(RangeVarGetCreationNamespace(name)))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("a stream table cannot be temporary"),
                errhint("Create it in a permanent schema."));
    // Room on each page lets most updates stay on it, and so leave the indexes alone.
    Oid table = pg::create_table(name, column_definitions(query), GetUserId(),
                                 list_make1(pg::storage_option("fillfactor", "80")));
    follow_query(table, query, definition, initialize);
    return table;
}

void follow_query(Oid table, Query *query, Definition definition, bool initialize) {
    pg::set_full_replica_identity(table);
    definition.table = table;
    definition.settings = current_settings();
    definition.settings.append(plan::session_settings_for(query));
    store_definition(definition);
    store_rule(table, query);
    guard(table);
    store_state({table});
    establish(definition, initialize, "first fill");
    note_contract(table);
}

void alter(Definition definition, Query *query) {
    Definition old = get_definition(definition.table);
    pg::Vector<Oid> filled = query ? filled_tables() : pg::Vector<Oid>();
    // A name with no value is one that a dump has withheld.
    definition.settings.keep_if([&](const char *setting) { return !query || strchr(setting, '='); });
    for (const char *setting : query ? plan::session_settings_for(query) : pg::Vector<const char *>())
        if (!definition.setting(pnstrdup(setting, strcspn(setting, "="))))
            definition.settings.push_back(setting);
    bool is_filled = get_state(definition.table).moment || get_state(definition.table).is_restored;
    auto is_same = [](const char *a, const char *b) { return strcmp(a, b) == 0; };
    bool changes_contract =
        query || definition.mode != old.mode || !std::ranges::equal(definition.key.span(), old.key.span(), is_same);
    if (changes_contract)
        refuse_if_consumed(definition.table, "be given another query, key or refresh mode");
    store_definition(definition);
    bool is_maintained = definition.mode == RefreshMode::Immediate && !definition.is_suspended;
    if (!is_maintained)
        discharge(definition.table);
    if (query) {
        store_rule(definition.table, query);
        refuse_cycle(definition.table);
        fit_columns(definition, query, Naming::AsInQuery);
    }
    if (changes_contract) {
        establish(definition, is_filled, query ? "its query was changed" : nullptr);
        note_contract(definition.table);
    }
    refill(filled.span());
    // Writers take over from a table that is up to date.
    if (is_maintained && is_filled && (old.mode != definition.mode || old.is_suspended)) {
        Request request{definition.table, Upstream::Joined};
        refresh(request);
    }
}

void refill(std::span<const Oid> tables) {
    for (Oid table : tables)
        if (std::optional<State> state = find_state(table); state && !state->moment) {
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

void repair(Oid table, Initiator initiator) {
    lock_with_upstream(table);
    const Query *query = stored_query(table);
    pg::Vector<Oid> filled;
    if (initiator == Initiator::Manual && !has_query_columns(table, query)) {
        filled = filled_tables();
        fit_columns(get_definition(table), query, Naming::AsInQuery);
    }
    // Its fill is for its coordinator to ask for.
    if (get_definition(table).is_external) {
        mend_capture(table, true);
        return;
    }
    Request request{table, initiator == Initiator::Manual ? Upstream::All : Upstream::Scheduled, initiator};
    request.demand = {Action::Reinitialize, "repair"};
    refresh(request);
    refill(filled.span());
}

bool mend_capture(Oid table, bool is_known_broken) {
    auto is_due_for_fill = [&] { return is_known_broken || compile(table).reason_to_reinitialize(get_state(table)); };
    if (!is_due_for_fill() && !compile(table).has_new_parts(get_state(table)))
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
    feed::remove_consumer(table);
    remove_records(table);
    remove_definition(table);
}

} // namespace trickle::table
