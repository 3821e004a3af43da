// How the launcher starts schedulers, and a scheduler its workers.
#pragma once

#include "pg/process.hpp"
#include "scheduler/shared.hpp"

namespace trickle::scheduler {

using pg::now;

/// Where a scheduler or a worker belongs.
struct Assignment {
    Oid database;
    int slot;
    int mailbox;
    uint32 ticket;
};

/// Null if the server has no room for another background worker.
BackgroundWorkerHandle *start_process(const char *role, Assignment assignment);
bool has_ended(BackgroundWorkerHandle *process);

Assignment own_assignment();
/// Shows this process in `presence` until it exits.
void enter(Presence &presence);

} // namespace trickle::scheduler
