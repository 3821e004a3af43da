// A tree stage's arrangement: a row for each group, with its results, a hash of its keys, and the root of its tree;
// and a row for each other page.
#pragma once

#include "engine/evaluator.hpp"

namespace trickle::engine {

/// Fills the stage's empty table.
RowCounts fill_trees(const plan::Stage &stage, const Locator &locator, Evaluator &evaluator);
/// Follows the changes of the stage's inputs, and adds the change in its groups to `output`.
RowCounts propagate_trees(const plan::Stage &stage, const Locator &locator, Evaluator &evaluator, Delta &output);

} // namespace trickle::engine
