#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

/// Works out a fold stage from the expressions that are evaluated for each group.
class FoldBuilder {
  public:
    FoldBuilder();

    /// Keys come first.
    void add_key(Node *expression, SortGroupClause *clause);
    /// Rewrites an expression over groups into one over the stage's columns, adding the columns that it needs.
    Node *translate(Node *expression);

    /// The expressions over input rows that the stage needs as its input's outputs.
    List *arguments() const { return arguments_; }
    /// Names the first thing that could not be folded, if any.
    const char *obstacle() const;
    Stage *finish(const Linear &input);

  private:
    int add_accumulator(Accumulation kind, Node *argument, Oid collation);
    Node *column(FoldColumn column, pg::ColumnType type, const char *name);
    Node *translate_aggregate(const Aggref *aggregate);
    void close_keys();

    Stage *stage_;
    List *arguments_ = NIL;
    const char *obstacle_ = nullptr;
};

/// The distinct rows of `input`, by these SortGroupClauses, one for each of its first columns.
/// Null if they cannot be stored.
Stage *distinct_stage(const Linear &input, List *clauses);

} // namespace trickle::plan
