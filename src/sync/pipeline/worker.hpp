// The task that runs one generation of a sync. A dead destination holds up its worker, and other tasks move away.
#pragma once

#include "feed/source.hpp"

namespace trickle::sync {

void install();

void summon_at_commit(feed::ConsumerId generation);
/// For a generation that could run. Null if it has its worker.
const char *reason_for_no_progress(feed::ConsumerId generation);

} // namespace trickle::sync
