// What the decoder does when the server shuts down: it leaves its tables to triggers, and drops the slot. So nothing
// depends on a slot after a switchover or pg_upgrade, and none is left on a primary that comes back as a standby. The
// next decoder switches back.
#pragma once

#include "pg/memory.hpp"

namespace trickle::feed {

bool is_server_stopping();

/// Keeps out the writers of all tables that are captured from the WAL. Returns false if one stays, as a prepared one
/// does. The process cannot be interrupted by now, so this never joins a lock's queue.
bool lock_wal_sources();

/// Under those locks, once all that the slot with this origin has for them is stored. The caller drops the slot.
void leave_to_triggers(XLogRecPtr origin);

} // namespace trickle::feed
