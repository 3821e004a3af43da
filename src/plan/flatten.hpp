#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

/// The stage whose rows are those of the query, which has its views expanded and calls no volatile function.
Stage *root_stage(Query *query);

} // namespace trickle::plan
