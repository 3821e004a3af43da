// What the HTTP server's processes show of themselves. The *front* has the sockets and no database. *Handlers* each
// have one database, and answer the front's jobs one at a time.
#pragma once

#include "scheduler/shared.hpp"

namespace trickle::control {

inline constexpr int max_handlers = 8;

/// Guarded by the scheduler's mutex.
struct HttpShared {
    scheduler::Presence front;
    /// Why it is not listening. Empty if it is.
    std::array<char, 256> problem;
    struct {
        Oid database;
        scheduler::Presence process;
    } handlers[max_handlers];
    /// The latest that are known to have access tokens.
    std::array<Oid, 8> databases;
};

/// Null unless the library was preloaded.
inline HttpShared *http_shared = nullptr;

void install();

/// Has refusals that name no database recorded in this one too.
void enlist_database();

} // namespace trickle::control
