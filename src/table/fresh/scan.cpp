// A change is laid over the stored rows after the conditions and the select list: both sides go through the same ones,
// and a row that is removed cancels one that looks like it. So the child can be any scan, even of an index alone.
#include "table/fresh/scan.hpp"

#include "pg/ddl/ddl.hpp"
#include "table/fresh/conditions.hpp"
#include "table/fresh/evaluation.hpp"
#include "table/fresh/merge.hpp"
#include "table/fresh/pending.hpp"
#include "table/rollups/target.hpp"
#include "engine/joins/execute.hpp"
#include "table/fresh/locks.hpp"

extern "C" {
#include "commands/explain.h"
#if PG_VERSION_NUM >= 180000
#include "commands/explain_format.h"
#endif
#include "optimizer/tlist.h"
}

namespace trickle::table {

namespace {

/// A scan that is repeated evaluates the query for each one's values, until that has cost this share of the whole.
constexpr double max_share_of_repeats = 0.3;
constexpr Cost planning_cost = 50;

struct FreshScan {
    CustomScanState node;
    /// Null if the stored rows are found by a query, or not needed.
    PlanState *child;
    Pending pending;
    ScanConditions conditions;
    /// The numbers of the table's columns.
    pg::Vector<int> columns;
    /// Of pending.change, once a scan has been repeated.
    ValueIndex *index;

    /// Without a child: whole rows, with the change in them. They are kept for as long as no condition varies.
    Tuplestorestate *rows;
    TupleTableSlot *stored_row;
    /// Whether pending.change has all the rows instead.
    bool is_all_change;
    Cost whole_cost, spent;

    /// What lasts for one scan. Null until that has begun.
    MemoryContext context;
    Removals removals;
    engine::Delta *outputs;
    Additions added;
    /// The next row of each side, where it has been fetched.
    std::optional<TupleTableSlot *> next_stored, next_added;

    PlanState &state() { return node.ss.ps; }
    Oid table() const { return RelationGetRelid(node.ss.ss_currentRelation); }
    List *sort_keys() const { return castNode(CustomScan, node.ss.ps.plan)->custom_private; }
};

pg::Vector<pg::ColumnType> column_types(const FreshScan &scan) {
    pg::Vector<pg::ColumnType> types;
    for (int number : scan.columns)
        types.push_back(
            pg::ColumnType::of(TupleDescAttr(RelationGetDescr(scan.node.ss.ss_currentRelation), number - 1)));
    return types;
}

/// The outputs for a whole row. Null if the conditions reject it.
TupleTableSlot *outputs_for(FreshScan &scan, engine::Row row) {
    CHECK_FOR_INTERRUPTS();
    TupleTableSlot *slot = ExecClearTuple(scan.node.ss.ss_ScanTupleSlot);
    std::fill_n(slot->tts_isnull, slot->tts_tupleDescriptor->natts, true);
    for (int i = 0; i < scan.columns.size(); i++) {
        slot->tts_values[scan.columns[i] - 1] = row.values[i];
        slot->tts_isnull[scan.columns[i] - 1] = row.nulls[i];
    }
    slot->tts_tableOid = scan.table();
    ExprContext *context = scan.state().ps_ExprContext;
    ResetExprContext(context);
    context->ecxt_scantuple = ExecStoreVirtualTuple(slot);
    if (!ExecQual(scan.state().qual, context))
        return nullptr;
    return scan.state().ps_ProjInfo ? ExecProject(scan.state().ps_ProjInfo) : slot;
}

/// Passes `sink` the whole rows that may meet the conditions, without the change.
void read_rows(const FreshScan &scan, List *conditions, engine::RowSink sink) {
    if (!scan.pending.reason)
        return engine::run_whole(rows_where(scan.table(), conditions), false, sink);
    Evaluation(scan.table(), scan.pending.boundary).run(conditions, sink);
    require_same_partitions(scan.node.ss.ps.state->es_plannedstmt);
}

/// Returns whether it has put all the rows into the change, where each repeat of the scan finds its own by their hash.
bool evaluate_for_all_repeats(FreshScan &scan) {
    if (!scan.pending.reason || !scan.conditions.has_varying())
        return false;
    Evaluation evaluation(scan.table(), scan.pending.boundary);
    scan.whole_cost = scan.whole_cost > 0 ? scan.whole_cost : evaluation.cost(scan.conditions.now(false));
    Cost cost = evaluation.cost(scan.conditions.now(true)) + planning_cost;
    scan.spent = cost + (scan.conditions.varying_equality() ? scan.spent : 0);
    if (scan.spent < max_share_of_repeats * scan.whole_cost)
        return false;
    engine::Delta *all = pg::in_context(scan.state().state->es_query_cxt, [&] {
        return engine::Delta::create(engine::RowShape(column_types(scan).span()), CurrentMemoryContext);
    });
    read_rows(scan, scan.conditions.now(false), [&](engine::Row row) { all->add(row, 1); });
    if (engine::Delta *change = std::exchange(scan.pending.change, nullptr)) {
        change->each([&](engine::Row row, int64 weight) { all->add(row, weight); });
        change->release();
    }
    all->finish();
    scan.pending.change = all;
    return true;
}

void find_rows(FreshScan &scan) {
    if (scan.rows && !scan.conditions.has_varying())
        return tuplestore_rescan(scan.rows);
    if (scan.rows)
        tuplestore_end(std::exchange(scan.rows, nullptr));
    if ((scan.is_all_change = evaluate_for_all_repeats(scan)))
        return;
    pg::in_context(scan.state().state->es_query_cxt, [&] {
        scan.rows = tuplestore_begin_heap(false, false, work_mem);
        if (!scan.stored_row)
            scan.stored_row =
                MakeSingleTupleTableSlot(engine::RowShape(column_types(scan).span()).descriptor(), &TTSOpsMinimalTuple);
    });
    auto add = [&](engine::Row row) {
        tuplestore_putvalues(scan.rows, scan.stored_row->tts_tupleDescriptor, const_cast<Datum *>(row.values),
                             const_cast<bool *>(row.nulls));
    };
    const engine::Delta *change = scan.pending.change;
    Removals removals = change ? Removals(*change, pg::first_numbers(scan.columns.size())) : Removals();
    read_rows(scan, scan.conditions.now(true), [&](engine::Row row) {
        if (removals.is_empty() || !removals.take(row))
            add(row);
    });
    if (change)
        change->each([&](engine::Row row, int64 weight) {
            for (; weight > 0; weight--)
                add(row);
        });
}

/// What the change makes of the outputs. Null if nothing.
engine::Delta *change_of_outputs(FreshScan &scan) {
    engine::Delta *outputs = nullptr;
    engine::Delta::Cursor cursor(*scan.pending.change);
    auto take = [&] {
        TupleTableSlot *row = outputs_for(scan, cursor.row());
        if (row && !outputs)
            outputs = engine::Delta::create(
                engine::RowShape(pg::types_of(get_tlist_exprs(scan.state().plan->targetlist, true)).span()),
                scan.context);
        if (row)
            pg::in_context(scan.state().ps_ExprContext->ecxt_per_tuple_memory,
                           [&] { outputs->add(engine::Row::of(row), cursor.weight()); });
    };
    if (const OpExpr *equality = scan.pending.change->is_in_memory() ? scan.conditions.varying_equality() : nullptr) {
        int column = castNode(Var, pg::strip_relabels(pg::nth(equality->args, 0)))->varattno - 1;
        if (scan.index == nullptr)
            scan.index = pg::in_context(scan.state().state->es_query_cxt,
                                        [&] { return pg::make<ValueIndex>(*scan.pending.change, column, equality); });
        const auto *value = lsecond_node(Const, equality->args);
        for (ValueIndex::Entry entry :
             value->constisnull ? std::span<const ValueIndex::Entry>() : scan.index->find(value->constvalue)) {
            cursor.move_to(entry.row);
            take();
        }
    } else {
        while (cursor.next())
            take();
    }
    if (outputs)
        outputs->finish();
    return outputs;
}

TupleTableSlot *next_stored(FreshScan &scan) {
    MemoryContext scratch = scan.state().ps_ExprContext->ecxt_per_tuple_memory;
    while (scan.child) {
        TupleTableSlot *row = ExecProcNode(scan.child);
        if (TupIsNull(row) || scan.removals.is_empty())
            return TupIsNull(row) ? nullptr : row;
        MemoryContextReset(scratch);
        if (!pg::in_context(scratch, [&] { return scan.removals.take(engine::Row::of(row)); }))
            return row;
    }
    while (scan.rows && tuplestore_gettupleslot(scan.rows, true, false, scan.stored_row))
        if (TupleTableSlot *row = outputs_for(scan, engine::Row::of(scan.stored_row)))
            return row;
    return nullptr;
}

void add_change(FreshScan &scan, const engine::Delta &outputs) {
    // A pending row is nowhere, so a row is not known by its place.
    pg::Vector<int> compared;
    for (const TargetEntry *output : pg::each<TargetEntry>(scan.state().plan->targetlist))
        if (!IsA(output->expr, Var) || castNode(Var, output->expr)->varattno >= 0)
            compared.push_back(output->resno - 1);
    scan.removals = Removals(outputs, compared);
    for (engine::Delta::Cursor cursor(outputs); cursor.next();)
        for (int64 copies = cursor.weight(); copies > 0; copies--)
            scan.added.add(cursor.row());
}

void start(FreshScan &scan) {
    scan.context = pg::make_context("trickle fresh scan", scan.state().state->es_query_cxt);
    MemoryContext outer = MemoryContextSwitchTo(scan.context);
    PushActiveSnapshot(scan.state().state->es_snapshot);
    if (!scan.child && !scan.is_all_change)
        find_rows(scan);
    PopActiveSnapshot();
    scan.added = Additions(ExecGetResultType(&scan.state()), scan.sort_keys());
    if ((scan.outputs = scan.pending.change && !scan.rows ? change_of_outputs(scan) : nullptr))
        add_change(scan, *scan.outputs);
    while (TupleTableSlot *row = scan.rows && scan.sort_keys() ? next_stored(scan) : nullptr)
        scan.added.add(engine::Row::of(row));
    scan.added.finish();
    MemoryContextSwitchTo(outer);
}

void stop(FreshScan &scan) {
    if (scan.context == nullptr)
        return;
    scan.added.release();
    if (scan.outputs)
        scan.outputs->release();
    scan.removals = {};
    scan.next_stored = scan.next_added = std::nullopt;
    MemoryContextDelete(std::exchange(scan.context, nullptr));
}

TupleTableSlot *next_fresh_row(CustomScanState *node) {
    auto &scan = *reinterpret_cast<FreshScan *>(node);
    if (scan.child && !scan.pending.change)
        return ExecProcNode(scan.child);
    if (scan.context == nullptr)
        start(scan);
    if (!scan.next_stored)
        scan.next_stored = next_stored(scan);
    if (!scan.next_added)
        scan.next_added = scan.added.next();
    bool is_added =
        *scan.next_added && (!*scan.next_stored || scan.added.is_before(*scan.next_added, *scan.next_stored));
    std::optional<TupleTableSlot *> &side = is_added ? scan.next_added : scan.next_stored;
    // A side that has ended is not asked again.
    return *side ? std::exchange(side, std::nullopt).value_or(nullptr) : nullptr;
}

/// A child applies the conditions to all stored rows.
bool may_fail_on_removed_rows(FreshScan &scan) {
    bool has_removals = false;
    if (scan.pending.change && may_fail_on_some_rows(scan.state().plan->qual))
        scan.pending.change->each([&](engine::Row, int64 weight) { has_removals |= weight < 0; });
    return has_removals;
}

void begin_fresh_scan(CustomScanState *node, EState *estate, int flags) {
    auto &scan = *reinterpret_cast<FreshScan *>(node);
    // It passes on the child's slots as well as its own.
    scan.state().resultopsset = true;
    scan.state().resultopsfixed = false;
    scan.state().resultops = nullptr;
    TupleDesc columns = RelationGetDescr(node->ss.ss_currentRelation);
    for (int i = 0; i < columns->natts; i++)
        if (!TupleDescAttr(columns, i)->attisdropped)
            scan.columns.push_back(i + 1);
    bool is_run = !(flags & EXEC_FLAG_EXPLAIN_ONLY);
    // Now, since no subtransaction can start once a parallel plan runs.
    PushActiveSnapshot(estate->es_snapshot);
    if (stored_reads_depth == 0 && !is_known_to_be_current(scan.table())) {
        scan.conditions = ScanConditions(&node->ss, scan.columns);
        scan.pending = find_pending(scan.table(), scan.conditions.now(false));
        require_same_partitions(estate->es_plannedstmt);
        if (is_run && !estate->es_epq_active)
            count_read(scan.table(), scan.pending.path);
    }
    PopActiveSnapshot();
    // A recheck of a row that others have changed would have the child fetch a pending row by its place.
    List *children = castNode(CustomScan, scan.state().plan)->custom_plans;
    if (children != NIL && !scan.pending.reason && !estate->es_epq_active && !may_fail_on_removed_rows(scan))
        node->custom_ps = list_make1(scan.child = ExecInitNode(static_cast<Plan *>(linitial(children)), estate, flags));
    else if (is_run && !scan.conditions.is_made())
        scan.conditions = ScanConditions(&node->ss, scan.columns);
}

void repeat_fresh_scan(CustomScanState *node) {
    auto &scan = *reinterpret_cast<FreshScan *>(node);
    stop(scan);
    if (scan.child && scan.state().chgParam)
        UpdateChangedParamSet(scan.child, scan.state().chgParam);
    if (scan.child && !scan.child->chgParam)
        ExecReScan(scan.child);
}

void end_fresh_scan(CustomScanState *node) {
    auto &scan = *reinterpret_cast<FreshScan *>(node);
    stop(scan);
    ExecEndNode(scan.child);
    if (scan.rows)
        tuplestore_end(scan.rows);
    if (scan.pending.change)
        scan.pending.change->release();
}

void explain_fresh_scan(CustomScanState *node, List *, ExplainState *explain) {
    const Pending &pending = reinterpret_cast<FreshScan *>(node)->pending;
    ExplainPropertyText("Rows",
                        pending.reason                     ? "evaluated"
                        : pending.path == ReadPath::Merged ? "merged"
                                                           : "stored",
                        explain);
    if (pending.reason)
        ExplainPropertyText("Evaluated Because", pending.reason, explain);
    if (!pending.reason || pending.changes > 0)
        ExplainPropertyInteger("Pending Changes", nullptr, pending.changes, explain);
}

const CustomExecMethods fresh_exec_methods = {.CustomName = fresh_scan_name,
                                              .BeginCustomScan = begin_fresh_scan,
                                              .ExecCustomScan = next_fresh_row,
                                              .EndCustomScan = end_fresh_scan,
                                              .ReScanCustomScan = repeat_fresh_scan,
                                              .ExplainCustomScan = explain_fresh_scan};

} // namespace

const CustomScanMethods fresh_scan_methods = {.CustomName = fresh_scan_name, .CreateCustomScanState = [](CustomScan *) {
                                                  auto *scan = pg::make<FreshScan>();
                                                  NodeSetTag(scan, T_CustomScanState);
                                                  scan->node.methods = &fresh_exec_methods;
                                                  return pg::node(scan);
                                              }};

} // namespace trickle::table
