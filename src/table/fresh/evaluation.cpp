#include "table/fresh/evaluation.hpp"

#include "engine/joins/execute.hpp"
#include "pg/session/snapshots.hpp"
#include "plan/dependencies/relations.hpp"
#include "plan/dependencies/settings.hpp"
#include "plan/rewrites/settle.hpp"
#include "plan/stages/block.hpp"
#include "table/definition/columns.hpp"
#include "table/definition/rule.hpp"
#include "table/rollups/freeze.hpp"
#include "table/rollups/rollup.hpp"
#include "table/rollups/target.hpp"
#include "engine/storage/arrangement.hpp"

namespace trickle::table {

namespace {

/// The reader's plan has locked the sources before its snapshot was taken, but not their partitions, nor against its
/// own transaction. A snapshot that lasts for the transaction would see no more through the query itself.
void require_visible_rows(const PlannedStmt *plan) {
    for (Oid table : pg::oids(plan->relationOids)) {
        HeapTuple row = SearchSysCacheCopy1(RELOID, table);
        if (row &&
            (!IsolationUsesXactSnapshot() ||
             TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetXmin(row->t_data))) &&
            pg::was_rewritten_since(table, GetActiveSnapshot()) && pg::class_of(table, GetActiveSnapshot()) &&
            !find_definition(table))
            ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
                    errmsg("a source of a stream table was truncated or rewritten after the read began"),
                    errhint("Run the statement again."));
    }
}

} // namespace

Evaluation::Evaluation(Oid table, std::optional<plan::Cut> boundary)
    : definition_(get_definition(table)), boundary_(boundary) {}

template <class Work>
void Evaluation::with_queries(List *conditions, Work work) const {
    Oid table = definition_.table;
    MemoryContext scratch = pg::make_context("trickle evaluation"), outer = MemoryContextSwitchTo(scratch);
    run_as_table(definition_, [&] {
        const Query *stored = stored_query(table);
        if (!engine::has_columns(table, pg::types_of(pg::outputs_of(stored)).span()))
            ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                    errmsg("stream table \"%s\" no longer has the columns of its query", get_rel_name(table)),
                    errhint("Call trickle.repair_stream_table() to restore them."));
        pg::Vector<const char *> settings = definition_.settings_and_defaults();
        pg::set_custom_settings_locally(settings.span());
        Query *query = plan::with_custom_settings(plan::expand_views(stored), settings.span()), *frozen = nullptr;
        plan::refuse_policies_on_session_user(query);
        for (const char *setting : definition_.settings)
            if (strchr(setting, '=') && plan::is_extension_setting(setting))
                pg::set_locally(pnstrdup(setting, strcspn(setting, "=")), strchr(setting, '=') + 1);

        if (definition_.frozen) {
            Horizon horizon = parse_horizon(definition_.frozen, NamedColumns::of(table));
            plan::Cut boundary = boundary_ ? *boundary_ : boundary_for_reader(table, horizon, nullptr);
            frozen =
                rows_where(table, list_concat(horizon.scale().conditions(horizon.key, {{}, boundary}), conditions));
            plan::Division live = plan::divide(query, horizon.key, {boundary});
            query = live.obstacle ? query : live.query;
            conditions = lappend(list_copy(conditions), horizon.scale().condition(horizon.key, {boundary}));
        }
        if (conditions != NIL) {
            List *columns = plan::vars_for(pg::types_of(pg::outputs_of(query)).span());
            query = pg::select_from(query);
            query->jointree->quals = pg::all_of(conditions);
            for (Node *column : pg::each<Node>(columns))
                pg::add_output(query, column);
        }
        work(frozen, query);
    });
    MemoryContextSwitchTo(outer);
    MemoryContextDelete(scratch);
}

Cost Evaluation::cost(List *conditions) const {
    Cost total = 0;
    with_queries(conditions, [&](const Query *, const Query *query) {
        total = engine::plan_whole(query, engine::reads_fresh_rows)->planTree->total_cost;
    });
    return total;
}

void Evaluation::run(List *conditions, engine::RowSink sink) const {
    with_queries(conditions, [&](const Query *frozen, const Query *query) {
        if (frozen)
            engine::run_whole(frozen, false, sink);
        PlannedStmt *plan = engine::plan_whole(query, engine::reads_fresh_rows | CURSOR_OPT_PARALLEL_OK);
        require_visible_rows(plan);
        engine::run_plan(plan, sink);
    });
}

} // namespace trickle::table
