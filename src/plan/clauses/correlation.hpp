// Rows that depend on the current row of an enclosing query.
#pragma once

#include "plan/clauses/planner.hpp"
#include "pg/trees/expressions.hpp"

namespace trickle::plan {

/// A condition `inner <op> outer`, of which one side has only the block's own Vars and the other only enclosing ones.
struct Tie {
    Oid comparison;
    Node *inner;
    Node *outer;
    Oid collation;

    static std::optional<Tie> of(Node *condition);
    int strategy() const { return pg::own_strategy(comparison, exprType(inner)); }
    Node *holds_for(Node *value) const { return pg::compare(comparison, value, outer, collation); }
};

/// How rows that were correlated are tied to the enclosing row now: by keys, which are their first outputs.
struct Correlation {
    pg::Vector<SortGroupClause *> keys;
    /// Conditions on the keys, as the first columns of input 1, and on Vars of enclosing queries.
    /// If there are keys, the first is never null in a row that matches.
    List *match = NIL;

    bool is_needed() const { return !keys.empty() || match != NIL; }
    /// Adds a constant key if there is none, so that grouping no rows gives no group.
    void ensure_key(Linear &rows);

    /// The rows of a stage that match, without the keys.
    Block scan(const Stage *stage) const;
    /// The same for a stage that has one row for each key: that row, or nulls. The last output says which.
    Block look_up(const Stage *stage) const;
};

/// Frees the rows of Vars of enclosing queries, so that a stage can take them.
Correlation decorrelate(const Frame &frame, Linear &rows);

/// The same, always by joining each block to a domain, which becomes its first input.
/// With `by_row`, the enclosing query's table is its own domain if it can be.
Correlation by_domain(const Frame &frame, Linear &rows, bool by_row = false);
bool is_tied_by_equalities(const Linear &rows);

/// Exactly one row, whose one output says whether there are any of `rows`.
Block exists(const Frame &frame, const Linear &rows);

/// If there is provably at most one of the rows: exactly one row, which is that or nulls. The last output says which.
std::optional<Block> at_most_one(const Linear &rows);

} // namespace trickle::plan
