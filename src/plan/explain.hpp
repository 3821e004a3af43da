#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

/// Lines that tell a user how the circuit is maintained, and which indexes on its sources would help.
pg::Vector<const char *> explain(const Circuit &circuit);

const char *kind_name(const Stage &stage);

} // namespace trickle::plan
