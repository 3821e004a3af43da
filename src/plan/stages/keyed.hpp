// Stages that run a query of the server's again for each key whose rows have changed.
#pragma once

#include "plan/clauses/planner.hpp"
#include "plan/stages/window.hpp"

namespace trickle::plan {

/// A stage that stores the rows by their keys, which are the first outputs, and one that reads it. The query's
/// outputs start with the keys, and it is up to the caller to add more; then finish_keyed() completes the stage.
/// `order` is how rows may be looked up within a key: SortGroupClauses that refer to outputs, from 1.
Stage *begin_keyed(const Frame &frame, const Linear &rows, const pg::Vector<SortGroupClause *> &keys, List *order,
                   const char *purpose);
void finish_keyed(Stage *stage);

/// The rows with the value of each call as a further output. The calls share a PARTITION BY. If given, `in_order` has
/// the same rows from a window stage.
Linear keyed_windows(const Frame &frame, const Linear &rows, const pg::Vector<WindowCall> &calls, const char *purpose,
                     const Block *in_order = nullptr);

/// The first of the rows in each group of `partition`, by `order`. `count` and `offset` are expressions of the
/// outputs, or null.
Linear first_rows(const Frame &frame, const Linear &rows, List *partition, List *order, Node *count, Node *offset,
                  bool with_ties, const char *purpose);

} // namespace trickle::plan
