#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

/// Makes each stage store only the columns, and a keyed stage only the rows, that its readers use.
/// That is also how a ranking of which only the top is read comes to be kept by an index.
void trim(const pg::Vector<Stage *> &stages);

} // namespace trickle::plan
