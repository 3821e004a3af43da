// The framed functions of a window stage. A *slice* is a run of rows whose frames hold a changed place, with the rows
// that those frames hold in turn. The server evaluates each slice as if it were a partition.
#pragma once

#include "engine/evaluator.hpp"
#include "engine/windows/pass.hpp"

namespace trickle::engine {

/// Adds the framed values to the outputs of `rows`, whose first are the inputs of the stage. It returns them in the
/// stage's order, within partitions by these clauses.
Query *with_framed_values(const plan::Stage &stage, Query *rows, List *partition);

/// Brings up to date the framed values around the places, which are in the stage's order.
void evaluate_around(SortedRows &places, Pass &pass, Evaluator &evaluator);

} // namespace trickle::engine
