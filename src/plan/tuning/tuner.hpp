// What the rewrites share. Each is valid wherever it asks choose(), whatever the answer. So only `pays` may look at
// sizes, statistics or plain indexes.
#pragma once

#include "core/hash.hpp"
#include "plan/clauses/planner.hpp"
#include "plan/tuning/part.hpp"
#include "plan/tuning/tuning.hpp"
#include "plan/stages/block.hpp"
#include "plan/stages/fold.hpp"

namespace trickle::plan {

class Tuner {
  public:
    Tuner(Circuit &circuit, Tuning &tuning, const Workload *workload)
        : circuit(circuit), tuning_(tuning), workload_(workload) {}

    template <class Pays>
    bool choose(Pays pays) {
        return record(workload_ && !tuning_seed && has_room() && pays());
    }

    /// These leave out the stages that a block reads, as those may have no rows yet.
    double rows(const Block &block) const { return estimate(block, false); }
    double distinct_rows(const Block &block) const { return estimate(block, true); }
    /// Of a table, with no condition. Zero for any other input.
    double rows(const Input &input) const;
    int64 pages(const Input &input) const;
    /// These are about the tables that the input's rows come from. The first is how many rows changed in the refresh.
    double changes(const Input &input) const;
    bool is_costly(const Input &input) const;
    void mark_costly(const Input &input);

    /// A linear stage that has these outputs, and perhaps others. `purpose` is for explain().
    const Stage *store(const Block &rows, const char *purpose);
    Stage *fold(const Block &rows, List *keys, const pg::Vector<Measure> &measures, const char *purpose);

    Circuit &circuit;

  private:
    bool has_room() const;
    bool record(bool pays);
    double estimate(const Block &block, bool is_distinct) const;

    Tuning &tuning_;
    const Workload *workload_;
    int places_ = 0;
    pg::Vector<Stage *> stored_;
    Planner planner_ = {.memory_uncounted = MemoryContextMemAllocated(CurrentMemoryContext, false)};
};

/// Whether it takes its input's rows as they come, so that any blocks with the same rows will do.
bool is_tunable(const Stage &stage);

// simplify.cpp

bool is_same_block(const Block &a, const Block &b);
/// Empty unless they are all tunable.
pg::Vector<Reader> tunable_readers(const Circuit &circuit, const Stage &stage);

/// A column of a block that has the same value as `column` of a stage that it reads, in each row that the stage is in.
struct Twin {
    int varno, number, column;

    bool is(const Var *var) const { return var->varno == varno && var->varattno == number; }
    bool operator==(const Twin &) const = default;
};
/// `input` is counted from 0, and `column` from 1. The first is that column itself.
pg::Vector<Twin> twins_of(const Block &block, int input, int column);

/// Makes plain joins of the lookups whose padding a condition rejects, and drops those that nothing reads.
void simplify_joins(Stage &stage);
/// Has a stage leave out the rows that none of its readers wants.
void push_conditions(const Circuit &circuit, Stage &stage);
/// Has the readers of equal stages read one of them.
void merge_equal_stages(const Circuit &circuit);

// eager.cpp

void aggregate_early(Tuner &tuner, Stage &fold);

// partners.cpp

/// Has a fold keep only the groups that a selective partner of its one reader has keys for.
void reduce_by_partner(Tuner &tuner, Stage &fold);
/// Stores those inputs of the stage's joins that few rows pass, or that no index leads to.
void store_partners(Tuner &tuner, Stage &stage);

} // namespace trickle::plan
