#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

/// Entries that the planner adds to a query, for the values of subqueries and groups, are numbered from here.
inline constexpr int first_added_entry = 1 << 20;

/// A block under construction for one query level, with what each of that level's range table entries has become
/// in it. A Var of an enclosing query stays as it is, for that query's scope to resolve.
class Scope {
  public:
    /// What an entry stands for: its columns, then its whole row.
    struct Binding {
        int entry;
        int column_count;
    };
    using Bindings = pg::Vector<Binding>;

    /// The far side of an outer join is built like a subquery, to which the rest of its own query is enclosing.
    explicit Scope(bool is_side) : is_side_(is_side) {}
    /// Goes on from a block, whose outputs are the columns of the bindings.
    Scope(bool is_side, const Block &block, const Bindings &bindings);
    Scope copy() const;

    /// Returns its `varno` in the block. Its expressions are those of the block.
    int add_input(const Input &input);
    /// Adds the inputs and conditions of a subquery's block, and returns its outputs as expressions of this one.
    List *merge(const Block &subquery);
    void add_condition(Node *condition);

    /// `columns` are expressions of the block, for each of the bindings in turn.
    void bind(const Bindings &bindings, List *columns);
    /// Those of the query's own range table, in its order.
    Bindings bindings() const;
    /// The block, with the columns of those bindings as outputs.
    Block select_all() const;

    const pg::Vector<Input> &inputs() const { return block_.inputs; }
    int input_count() const { return block_.inputs.size(); }
    /// The block, with these expressions of the query as its outputs.
    Block select(List *outputs) const;
    /// Turns an expression of the query, which has no subqueries, into one of the block.
    Node *translate(Node *expression) const;

  private:
    struct Bound {
        int entry;
        List *columns;
    };

    Node *resolve(const Var *var) const;

    bool is_side_;
    Block block_;
    /// In order of entry.
    pg::Vector<Bound> bound_;
};

/// One for each combination of the UNION ALL arms in a FROM list.
using Scopes = pg::Vector<Scope>;

Scopes copy_scopes(const Scopes &scopes);
Linear select(const Scopes &scopes, List *outputs);

} // namespace trickle::plan
