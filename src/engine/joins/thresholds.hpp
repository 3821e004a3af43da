// When a single value that rows are compared with moves, only the rows between its old and its new value can change.
#pragma once

#include "engine/joins/bindings.hpp"

namespace trickle::engine {

/// Adds to the bindings a range for each such value, with parameters for its ends, so that its plan can be kept.
void bind_thresholds(const plan::Linear &rows, Bindings &bindings);

} // namespace trickle::engine
