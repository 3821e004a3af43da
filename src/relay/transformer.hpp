// The process that runs a database's transformations, a batch of each in turn.
#pragma once

#include "scheduler/service.hpp"

namespace trickle::relay {

inline constexpr scheduler::Service transformer("transformer");

} // namespace trickle::relay
