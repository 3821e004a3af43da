// Comparisons of the clock with expressions of a row. No index of the user's is on such an expression, so its values
// are stored in one. Where the clock is mixed in with the row, as in now() - opened < lasts, the stored value is the
// time at about which the comparison changes.
#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

/// It may give the stage's blocks new stages to read.
void store_compared_values(Stage &stage);

} // namespace trickle::plan
