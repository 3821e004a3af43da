// Keeping the buffers' size in bounds, whether or not anything refreshes.
#pragma once

#include "pg/server.hpp"
#include "worker/task.hpp"

namespace trickle::feed {

/// trickle.max_retention, in kilobytes.
extern int max_retention;

/// For the setting's check hook. A worker has the superuser's own settings, which are not everyone's.
bool note_server_cap(int *value, void **, GucSource source);
/// trickle.max_retention as the server's configuration has it.
int server_cap();

/// It cuts off the consumers that hold back too much, gives disk space back, and ends capture that nobody reads.
extern const worker::Kind janitor;

/// Counts what this process writes to the buffers.
void count_written(Size bytes);
/// If enough has been written since the last time. It never raises.
void summon_janitor_if_due();

// Giving a buffer's space back without vacuum, which any old snapshot holds up. Writers are sent to another segment,
// and the one that they left is truncated once it has been read. Both return false if a lock was not to be had.

enum class Rotation { WhenFull, Now };

bool rotate(Oid source, Rotation when);
bool empty_spent_segments(Oid source);

} // namespace trickle::feed
