// WITH RECURSIVE.
#pragma once

#include "engine/evaluator.hpp"

namespace trickle::engine {

/// Fills the stage's empty table.
RowCounts fill_fixpoint(const plan::Stage &stage, const Locator &locator, Evaluator &evaluator);

/// Follows the changes of the stage's inputs, and adds the change in its own rows to `output`.
RowCounts propagate_fixpoint(const plan::Stage &stage, const Locator &locator, Evaluator &evaluator, Delta &output);

} // namespace trickle::engine
