// Window stages.
//
// A change is followed in three passes over the stage's table. The first stores the rows that came and went, and notes
// their places. The second has the server evaluate the framed functions around those places (slices.hpp). The third
// goes on from each place with the running functions, until their stored values agree again (running.hpp).
#pragma once

#include "engine/evaluator.hpp"

namespace trickle::engine {

/// Passes `sink` all the rows that the stage should have.
void evaluate_window(const plan::Stage &stage, const Bindings &bindings, bool allow_parallel, RowSink sink);

/// Follows the changes of the stage's inputs, and adds the change in its own rows to `output`.
RowCounts propagate_window(const plan::Stage &stage, Evaluator &evaluator, Delta &output);

/// Makes a change in whole rows of the stage.
RowCounts apply_to_window(const plan::Stage &stage, const Delta &change, Oid table);

} // namespace trickle::engine
