#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

/// A smallest set of the stage's columns that unique constraints and grouping prove to be unique.
std::optional<Key> infer_key(const Stage &stage);

} // namespace trickle::plan
