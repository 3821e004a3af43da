#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

/// A block under construction for one query level, with what each of that level's range table entries
/// has become in it. A Var of an enclosing query stays as it is, for that query's scope to resolve.
class Scope {
  public:
    explicit Scope(Query *query);

    void add_table(int entry);
    void add_function(int entry);
    /// Adds the inputs and conditions of a subquery's block. This scope is left as it was.
    Scope joined_with(int entry, const Block &subquery) const;
    void add_condition(Node *condition);

    int input_count() const { return block_.inputs.size(); }
    /// The finished block, with these expressions of the query as its outputs.
    Block select(List *outputs) const;

  private:
    Node *translate(Node *expression) const;
    Node *resolve(const Var *var) const;
    Node *whole_row(const Var *var) const;

    Query *query_;
    Block block_;
    /// By range table index, the entry's columns as expressions of the block.
    pg::Vector<List *> columns_;
};

/// Replaces references to the columns of joins by the expressions behind them.
Node *expand_join_aliases(Query *query, Node *expression);

} // namespace trickle::plan
