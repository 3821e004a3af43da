// The process that runs one generation of a sync. Each has its own, so that a dead destination holds up no other.
#pragma once

#include "feed/source.hpp"

namespace trickle::sync {

void install();

void summon_at_commit(feed::Consumer generation);
/// For a generation that could run. Null if it has its process.
const char *reason_for_no_worker(feed::Consumer generation);

} // namespace trickle::sync
