#include "table/lifecycle.hpp"

#include "feed/subscribe.hpp"
#include "pg/ddl.hpp"
#include "pg/locks.hpp"
#include "table/refresh.hpp"
#include "table/storage.hpp"

extern "C" {
#include "catalog/pg_extension.h"
#include "commands/view.h"
#include "parser/analyze.h"
}

namespace trickle::table {

namespace {

/// Makes an error's position point into the query rather than into the call that passed it.
void point_into_query(void *sql) {
    if (int position = geterrposition(); position > 0) {
        errposition(0);
        internalerrposition(position);
        internalerrquery(static_cast<const char *>(sql));
    }
}

Oid create_view(Oid table, const Query *query) {
    // As an invoker's view it lends nobody its owner's privileges.
    Oid view =
        pg::create_private_relation("query", table, DEPENDENCY_INTERNAL, column_definitions(query), RELKIND_VIEW,
                                    pg::extension_owner(), list_make1(pg::storage_option("security_invoker", "true")));
    pg::run_as_extension_owner([&] { StoreViewQuery(view, pg::copy(query), false); });
    CommandCounterIncrement();
    return view;
}

void check_mode(const Compiled &compiled) {
    const plan::Stage *stage = compiled.circuit().recompute_stage();
    if (stage && compiled.definition.mode == RefreshMode::Differential)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("cannot refresh this query differentially, because of %s", stage->recompute.cause),
                errhint("Use refresh mode AUTO, which recomputes that part of the query."));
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
    ErrorContextCallback position{error_context_stack, point_into_query, const_cast<char *>(sql)};
    error_context_stack = &position;
    List *statements = pg_parse_query(sql);
    RawStmt *statement = list_length(statements) == 1 ? linitial_node(RawStmt, statements) : nullptr;
    Query *query = statement && IsA(statement->stmt, SelectStmt)
                       ? parse_analyze_fixedparams(statement, sql, nullptr, 0, nullptr)
                       : nullptr;
    if (query == nullptr || query->commandType != CMD_SELECT)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("a stream table's query must be a single SELECT"),
                errhint("Pass one SELECT, TABLE or VALUES statement, without INTO."));
    error_context_stack = position.previous;
    // The server would refuse to store some of what this refuses, with less to say about it.
    plan::refuse_unless_read_only(query);
    return query;
}

Oid create(RangeVar *name, Query *query, Definition definition, bool initialize) {
    if (isAnyTempNamespace(RangeVarGetCreationNamespace(name)))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("a stream table cannot be temporary"),
                errhint("Create it in a permanent schema."));
    // Room on each page lets most updates stay on it, and so leave the indexes alone.
    Oid table = pg::create_relation(name, column_definitions(query), RELKIND_RELATION, GetUserId(),
                                    list_make1(pg::storage_option("fillfactor", "80")));
    pg::run_as_extension_owner([&] { pg::run_sql("ALTER TABLE %s REPLICA IDENTITY FULL", pg::qualified_name(table)); });
    pg::create_trigger(table, "refuse_write", TRIGGER_TYPE_BEFORE,
                       TRIGGER_TYPE_INSERT | TRIGGER_TYPE_UPDATE | TRIGGER_TYPE_DELETE | TRIGGER_TYPE_TRUNCATE, false);
    ObjectAddress address{RelationRelationId, table, 0},
        extension{ExtensionRelationId, get_extension_oid("trickle", false), 0};
    recordDependencyOn(&address, &extension, DEPENDENCY_NORMAL);

    definition.table = table;
    definition.view = create_view(table, query);
    definition.settings = current_settings();
    store_definition(definition);
    store_state({table});
    establish(definition, initialize, "first fill");
    return table;
}

void alter(Definition definition, Query *query) {
    Definition old = get_definition(definition.table);
    if (query) {
        pg::drop_object(RelationRelationId, definition.view);
        definition.view = create_view(definition.table, query);
    }
    store_definition(definition);
    if (query) {
        refuse_cycle(definition.table);
        run_as_table(definition, [&] { fit_columns(definition.table, query); });
    }
    auto is_same = [](const char *a, const char *b) { return strcmp(a, b) == 0; };
    if (query || definition.mode != old.mode || !std::ranges::equal(definition.key.span(), old.key.span(), is_same))
        establish(definition, get_state(definition.table).moment.has_value(),
                  query ? "its query was changed" : nullptr);
}

void repair(Oid table, Initiator initiator) {
    lock_with_upstream(table);
    Definition definition = get_definition(table);
    const Query *query = stored_query(definition);
    if (initiator == Initiator::Manual && !has_query_columns(table, query))
        run_as_table(definition, [&] { fit_columns(table, query); });
    Request request{table, initiator == Initiator::Manual ? Upstream::All : Upstream::Scheduled, initiator};
    request.demand = {Action::Reinitialize, "repair"};
    refresh(request);
}

bool mend_capture(Oid table, bool is_known_broken) {
    if (!is_known_broken && !compile(table).reason_to_reinitialize(get_state(table)))
        return false;
    lock_with_upstream(table);
    refuse_cycle(table);
    const Compiled &compiled = compile(table);
    subscribe_to_sources(compiled);
    leave_old_sources(compiled);
    // Even if the cause is undone before the fill, changes may have gone unrecorded meanwhile.
    State state = get_state(table);
    state.fingerprint = 0;
    store_state(state);
    return true;
}

void forget(Oid table) {
    feed::unsubscribe(table);
    remove_records(table);
    remove_definition(table);
}

} // namespace trickle::table

TRICKLE_SQL_FUNCTION(trickle_refuse_write) {
    if (!CALLED_AS_TRIGGER(fcinfo))
        ereport(ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
                errmsg("function was not called as a trigger"));
    Relation table = reinterpret_cast<TriggerData *>(fcinfo->context)->tg_relation;
    ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
            errmsg("cannot change stream table \"%s\"", RelationGetRelationName(table)),
            errhint("Change the tables that its query reads."));
    PG_RETURN_NULL();
}
