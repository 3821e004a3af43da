#include "engine/joins/execute.hpp"

#include "pg/ddl/ddl.hpp"
#include "pg/session/progress.hpp"
#include "pg/trees/queries.hpp"
#include "pg/session/settings.hpp"
#include "pg/fence.hpp"

namespace trickle::engine {

namespace {

struct Receiver {
    DestReceiver destination;
    RowSink sink;
    MemoryContext row_context;
};

bool receive(TupleTableSlot *slot, DestReceiver *destination) {
    auto *receiver = reinterpret_cast<Receiver *>(destination);
    pg::in_context(receiver->row_context, [&] { receiver->sink(Row::of(slot)); });
    MemoryContextReset(receiver->row_context);
    pg::own_progress->rows++;
    return true;
}

void run(PlannedStmt *plan, ParamListInfo parameters, RowSink sink, const char *text) {
    Receiver receiver{*None_Receiver, sink, pg::make_context("trickle row")};
    receiver.destination.receiveSlot = receive;
    receiver.destination.mydest = DestTuplestore;
    QueryDesc *query = CreateQueryDesc(plan, text, GetActiveSnapshot(), InvalidSnapshot, &receiver.destination,
                                       parameters, nullptr, 0);
    ExecutorStart(query, 0);
    pg::run_to_end(query);
    ExecutorFinish(query);
    ExecutorEnd(query);
    FreeQueryDesc(query);
    MemoryContextDelete(receiver.row_context);
}

bool are_in_memory(const pg::Vector<DeltaInput> &inputs) {
    return std::ranges::all_of(inputs,
                               [](const DeltaInput &input) { return !input.delta || input.delta->is_in_memory(); });
}

/// Nothing can be written while workers run, so the rows wait until they have ended.
void run_in_parallel(PlannedStmt *plan, const pg::Vector<DeltaInput> &inputs, RowSink sink) {
    ParamListInfo parameters = delta_parameters(&inputs);
    int settings_level = NewGUCNestLevel();
    // Shared memory can be scarce, as in a container. The plan runs without workers too.
    bool has_room = are_in_memory(inputs) &&
                    !pg::peek([&] { std::ranges::for_each(share_deltas(inputs, parameters), dsm_detach); });
    pg::Vector<dsm_segment *> segments = has_room ? share_deltas(inputs, parameters) : pg::Vector<dsm_segment *>();
    if (!has_room)
        pg::set_locally("max_parallel_workers", "0");
    TupleDesc columns = ExecCleanTypeFromTL(plan->planTree->targetlist);
    Tuplestorestate *rows = tuplestore_begin_heap(false, false, refresh_memory / 4);
    run(
        plan, parameters,
        [&](Row row) {
            tuplestore_putvalues(rows, columns, const_cast<Datum *>(row.values), const_cast<bool *>(row.nulls));
        },
        refresh_text);
    std::ranges::for_each(segments, dsm_detach);
    AtEOXact_GUC(false, settings_level);

    Receiver receiver{*None_Receiver, sink, pg::make_context("trickle row")};
    for (TupleTableSlot *slot = MakeSingleTupleTableSlot(columns, &TTSOpsMinimalTuple);
         tuplestore_gettupleslot(rows, true, false, slot);) {
        CHECK_FOR_INTERRUPTS();
        receive(slot, &receiver.destination);
    }
    MemoryContextDelete(receiver.row_context);
    tuplestore_end(rows);
}

bool is_near(int64 a, int64 b) {
    constexpr int64 tolerance = 4, smallest = 4;
    if (a <= 0 || b <= 0)
        return a == b;
    return std::max(a, b) <= tolerance * std::max(std::min(a, b), smallest);
}

} // namespace

PlannedStmt *plan_whole(const Query *query, int options, const char *text) {
    return pg_plan_query(pg::copy(query), text, options, nullptr);
}

void run_plan(PlannedStmt *plan, RowSink sink, const char *text) {
    run(plan, nullptr, sink, text);
}

void run_whole(const Query *query, bool allow_parallel, RowSink sink, const char *text) {
    // A circuit of thousands of stages would keep the planner's memory for each.
    MemoryContext context = pg::make_context("trickle plan");
    auto plan = [&] {
        return plan_whole(query, reads_stored_rows | (allow_parallel ? CURSOR_OPT_PARALLEL_OK : 0), text);
    };
    run(pg::in_context(context, plan), nullptr, sink, text);
    MemoryContextDelete(context);
}

PlannedStmt *plan_with_deltas(Query *query, const pg::Vector<DeltaInput> &inputs, bool by_index) {
    int settings_level = NewGUCNestLevel();
    // A join that is planned in parts may get a part with no delta to start from.
    pg::set_locally("join_collapse_limit", "1000");
    pg::set_locally("from_collapse_limit", "1000");
    // The server expects a merge to stop early, and so reads much of an index for the sake of a few rows.
    constexpr int64 few = 1000;
    if (std::ranges::all_of(inputs, [](const DeltaInput &input) { return !input.delta || input.delta->size() <= few; }))
        pg::set_locally("enable_mergejoin", "off");
    if (by_index) {
        pg::set_locally("enable_seqscan", "off");
        pg::set_locally("enable_bitmapscan", "off");
    }
    // The planner scribbles on its input, parts of which belong to the circuit.
    bool is_large = are_in_memory(inputs) && std::ranges::any_of(inputs, [](const DeltaInput &input) {
                        return input.delta && input.delta->size() >= min_parallel_rows;
                    });
    PlannedStmt *plan =
        pg_plan_query(pg::copy(query), refresh_text, reads_stored_rows | (is_large ? CURSOR_OPT_PARALLEL_OK : 0),
                      delta_parameters(&inputs));
    AtEOXact_GUC(false, settings_level);
    // Compiled code is not kept with a plan, so each refresh would pay for it again.
    plan->jitFlags = 0;
    return plan;
}

void run_with_deltas(PlannedStmt *plan, const pg::Vector<DeltaInput> &inputs, RowSink sink) {
    if (plan->parallelModeNeeded)
        run_in_parallel(plan, inputs, sink);
    else
        run(plan, delta_parameters(&inputs), sink, refresh_text);
}

void scan_table(Oid table, RowSink sink, std::optional<std::span<const int>> columns) {
    run_whole(table_query(table, columns), false, sink);
}

Query *table_query(Oid table, std::optional<std::span<const int>> columns) {
    Query *query = pg::make_select();
    RangeTblEntry *entry = pg::add_table_entry(query, table, AccessShareLock);
    entry->inh = entry->relkind == RELKIND_PARTITIONED_TABLE;
    pg::list_last_entry(query);
    Relation relation = table_open(table, AccessShareLock);
    pg::Vector<int> all;
    for (Form_pg_attribute column : pg::live_columns(relation))
        all.push_back(column->attnum);
    for (int number : columns.value_or(all.span()))
        pg::add_output(query, pg::ColumnType::of(TupleDescAttr(RelationGetDescr(relation), number - 1)).var(1, number));
    table_close(relation, NoLock);
    return query;
}

PlannedStmt *PlanCache::find(const Sizes &sizes) {
    auto matches = [&](const Entry &entry, auto is_alike) {
        return entry.plan && std::ranges::equal(sizes, entry.sizes, is_alike);
    };
    for (const Entry &entry : entries_)
        if (matches(entry, is_near))
            return entry.plan;
    // A few idle terms cost far less than planning, until they have been run many times.
    constexpr int max_stand_ins = 16;
    auto covers = [](int64 now, int64 planned) { return is_near(now == 0 && planned > 0 ? 1 : now, planned); };
    for (Entry &entry : entries_)
        if (matches(entry, covers) && ++entry.stand_ins % max_stand_ins != 0)
            return entry.plan;
    return nullptr;
}

void PlanCache::add(const Sizes &sizes, const PlannedStmt *plan, MemoryContext parent) {
    // It avoids an index that this transaction may not use yet, but later ones may.
    if (plan->transientPlan)
        return;
    Entry &entry = entries_[next_victim_++ % entries_.size()];
    if (MemoryContext old = std::exchange(entry, {}).context)
        MemoryContextDelete(old);
    MemoryContext context = pg::make_context("trickle plan", parent);
    entry = pg::in_context(context, [&] { return Entry{context, sizes.copy(), pg::copy(plan)}; });
}

} // namespace trickle::engine
