// Running a circuit under the active snapshot, as the current role.
#pragma once

#include "engine/evaluator.hpp"
#include "feed/buffers/reader.hpp"

namespace trickle::engine {

struct StageActivity {
    int64 changes_in = 0;
    RowCounts rows = {};
    int64 microseconds = 0;
};

/// How one of the tables of a source has changed it.
struct TableChanges {
    Oid table;
    /// The source's columns, as this table numbers them.
    pg::Vector<int> columns;
    std::optional<feed::Reader> captured;
    /// The weight of each row that it has now: 1 if it has joined the source, -1 if it has left, else 0.
    int contents_weight;
    /// Whether to read those that this transaction has yet to write to its buffer.
    bool has_unwritten = false;
};

/// What a preview adds to the reading of a source's changes.
struct PreviewInput {
    /// Of its captured columns, counted from 1. The changes that fail them are left out.
    List *conditions = NIL;
    /// A change of all its columns that its table has yet to get.
    const Delta *overlay = nullptr;
};

/// One refresh of a program. Use one of the ways to bring it up to date, then finish().
class Run {
  public:
    explicit Run(Program &program, Caution caution = Caution::Usual);

    /// Loads the changes of the circuit's source with this index. Returns why it could not, if so.
    const char *read_changes(int source, std::span<const TableChanges> tables, PreviewInput preview = {});
    /// Passes the loaded changes through the stages. The clock stages either move to now(), or stay as they are.
    void propagate(bool moves_clock);
    /// The same, but it writes nothing, and only output() tells of it. Returns why it could not, if so.
    const char *preview();
    /// Evaluates each stage whole, and applies the difference.
    void recompute();
    void recompute(const plan::Stage &stage);
    /// Replaces the rows of the stage's table, which needs no index for it. Earlier stages must be up to date.
    void fill(const plan::Stage &stage);

    /// Passes `sink` the rows that the stage's table should hold. Not for a stage that reads itself.
    void evaluate(const plan::Stage &stage, bool allow_parallel, RowSink sink) const;

    /// A recompute stage that propagate() had to evaluate, if any.
    const plan::Stage *recomputed_stage() const { return recomputed_; }
    /// What propagate() or recompute() changed in the last stage's table, until finish(). Null if it did not get there.
    const Delta *output() const;
    /// By stage.
    pg::Vector<StageActivity> finish();

  private:
    /// Shows that the stage is being worked on, and counts the time of `work` for it.
    template <class Work>
    void work_on(const plan::Stage &stage, Work work);
    void write_all_rows(const plan::Stage &stage);
    bool has_target(const plan::Stage &stage) const { return program_.target && &stage == &program_.circuit.root(); }
    /// Returns the part that was written.
    Delta *write_to_target(Delta &change);
    Delta *apply_difference(const plan::Stage &stage);
    Delta *propagate(const plan::Stage &stage);
    /// Null if it is read-only, and would have to read a group again.
    Delta *propagate_fold(const plan::Stage &stage, Writer::Access access = Writer::Access::Write);
    /// Null if it cannot.
    Delta *preview(const plan::Stage &stage);
    Delta *difference_of(const plan::Stage &stage);

    Program &program_;
    Evaluator evaluator_;
    pg::Vector<StageActivity> activity_;
    const plan::Stage *recomputed_ = nullptr;
};

} // namespace trickle::engine
