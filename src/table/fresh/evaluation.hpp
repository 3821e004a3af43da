// A stream table's query, run for a reader. It needs nothing that a refresh stores or locks, and so is always right.
#pragma once

#include "engine/rows.hpp"
#include "plan/division/cut.hpp"
#include "table/definition/definition.hpp"

namespace trickle::table {

class Evaluation {
  public:
    /// For a rollup, the stored rows below the boundary stand in for the query's.
    Evaluation(Oid table, std::optional<plan::Cut> boundary);

    /// The conditions are as for find_pending(). They run as the table's owner.
    Cost cost(List *conditions) const;
    void run(List *conditions, engine::RowSink sink) const;

  private:
    /// Calls `work(frozen, query)` as the table. The first is null unless it is a rollup.
    template <class Work>
    void with_queries(List *conditions, Work work) const;

    Definition definition_;
    std::optional<plan::Cut> boundary_;
};

} // namespace trickle::table
