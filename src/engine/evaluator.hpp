// The deltas of one refresh, and the queries that stages run over them.
#pragma once

#include "engine/joins/bindings.hpp"
#include "engine/joins/execute.hpp"
#include "engine/storage/locator.hpp"
#include "engine/storage/target.hpp"

namespace trickle::engine {

/// A circuit with the tables that hold its stages, and the plans made for it so far.
struct Program {
    plan::Circuit circuit;
    /// By stage. The last is the stream table.
    pg::Vector<Locator> storage = {};
    /// By stage. Empty if no plans are to be kept.
    pg::Vector<PlanCache> plans = {};
    /// By source, the conditions of its Prefilter. Each is empty until it is needed.
    pg::Vector<std::optional<List *>> prefilters = {};
    /// Where the plans and prefilters are kept.
    MemoryContext context = nullptr;
    /// If not null, the last stage is linear or recomputed, and its table is read and written through this.
    const Target *target = nullptr;
};

/// The terms of a join pair old rows with new ones, and an expression can fail on a pair that never existed.
enum class Caution {
    Usual,
    /// Expressions wait until those pairs have cancelled. It is slower, so it is tried only after a failure.
    CancelFirst,
};

class Evaluator {
  public:
    Evaluator(Program &program, Caution caution);

    Caution caution() const { return caution_; }
    MemoryContext pool() const { return pool_; }
    Delta *new_delta(std::span<const pg::ColumnType> columns) const { return Delta::create(RowShape(columns), pool_); }
    /// The rows in the deltas of all that the stage reads.
    int64 changes_into(const plan::Stage &stage) const;

    /// Passes `sink` a weight and a row for each change of a stage's input or step; for a fold, each changed group.
    void run_changes(const plan::Stage &stage, const plan::Linear &rows, RowSink sink);
    /// The change of the stage's input, finished.
    Delta *changes_of(const plan::Stage &stage);
    /// As run_changes(), for the rows of a keyed stage.
    void run_keyed(const plan::Stage &stage, RowSink sink);
    /// The same if the table of its input lacks the changes.
    void preview_keyed(const plan::Stage &stage, Delta &change);
    /// Runs `make_query(rows)`, where that is a query for the rows of a delta of the stage's own.
    template <class MakeQuery>
    void run_over(const plan::Stage &stage, Delta &delta, MakeQuery make_query, RowSink sink) {
        pg::Vector<DeltaInput> inputs = {{.delta = &delta}};
        auto make_plan = [&] { return plan_with_deltas(make_query(rows_in(inputs, 0)), inputs); };
        run_cached(plans_of(stage), sizes_for(stage, delta), inputs, make_plan, sink);
    }
    /// Runs a query over the deltas, and does not keep its plan.
    void run_once(Query *query, RowSink sink) const;

    /// Frees the deltas.
    void finish();

    Bindings bindings;

  private:
    PlanCache::Sizes sizes_for(const plan::Stage &stage, const Delta &delta) const;
    PlanCache *plans_of(const plan::Stage &stage) const {
        return program_.plans.empty() ? nullptr : &program_.plans[stage.number];
    }
    template <class MakePlan>
    void run_cached(const plan::Stage &stage, const plan::Linear &rows, MakePlan make_plan, RowSink sink);
    /// `cache` may be null.
    template <class MakePlan>
    void run_cached(PlanCache *cache, const PlanCache::Sizes &sizes, const pg::Vector<DeltaInput> &inputs,
                    MakePlan make_plan, RowSink sink) const {
        if (PlannedStmt *plan = cache ? cache->find(sizes) : nullptr) {
            run_with_deltas(plan, inputs, sink);
            return;
        }
        // It frees the plan, and all that the planner leaves behind, which would add up over the stages.
        MemoryContext scratch = pg::make_context("trickle planning");
        pg::in_context(scratch, [&] {
            PlannedStmt *plan = make_plan();
            // A plan for a wide range would be a bad one for the next, and takes far longer to run than to make.
            constexpr Cost max_cost_for_range = 1000;
            if (cache && (bindings.ranges.empty() || plan->planTree->total_cost <= max_cost_for_range))
                cache->add(sizes, plan, program_.context);
            run_with_deltas(plan, inputs, sink);
        });
        MemoryContextDelete(scratch);
    }
    void narrow(const plan::Linear &rows);
    Query *cancel_first(const plan::Block &block);

    Program &program_;
    Caution caution_;
    MemoryContext pool_;
    /// The deltas that last only for one run_changes().
    pg::Vector<Delta *> temporary_;
};

} // namespace trickle::engine
