// Keeping the buffers' size in bounds, whether or not anything refreshes.
#pragma once

#include "pg/server.hpp"

namespace trickle::feed {

/// trickle.max_retention, in kilobytes.
extern int max_retention;

/// Counts what this process writes to the buffers.
void count_written(Size bytes);
/// Starts a process that calls tidy(), if enough has been written since the last one. It never raises.
void summon_janitor_if_due();
void summon_janitor_at_commit();

/// Cuts off the consumers that hold back too much, gives disk space back, and ends capture that nobody reads.
/// Call it outside any transaction. It leaves for later what it would have to wait for, and then returns false.
bool tidy(int server_cap = max_retention);

} // namespace trickle::feed
