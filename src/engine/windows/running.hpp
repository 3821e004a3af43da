// The running functions of a window stage.
#pragma once

#include "engine/windows/pass.hpp"

namespace trickle::engine {

/// Works out the running values of rows that come in the stage's order. Those rows have the stage's columns and a
/// number of the caller's, and go to the sink with the running ones filled in.
class Runner {
  public:
    Runner(const plan::Stage &stage, RowSink sink);

    /// Goes on after a stored row. Without one, the next row starts a partition.
    void resume(TupleTableSlot *before);
    /// Says how many rows the partition has up to there.
    void count_rows(int64 rows) { rows_ = rows; }
    /// The row's own running values are not read.
    void add(Row row, int64 number);
    /// Whether it looks at groups of peers, and so can only resume, and only knows all, at the end of one.
    bool goes_by_peers() const { return holds_peers_ || stage_.window.rank >= 0; }
    /// Whether the row belongs with the last one in that way.
    bool continues_group(Row row) const;
    /// Passes on the rows that wait for their last peer.
    void flush();
    void end();

  private:
    const plan::Stage &stage_;
    RowSink sink_;
    RowOrder order_;
    int width_, first_;
    bool holds_peers_;
    pg::Vector<ExprState *> steps_;
    ExprContext *context_;
    HeldRow last_;
    int64 rows_ = 0;
    RowBuffer row_;
    Tuplestorestate *peers_;
    TupleTableSlot *peer_;
};

/// Brings up to date the running values that follow the places, which are in the stage's order.
void run_on_from(SortedRows &places, Pass &pass);

} // namespace trickle::engine
