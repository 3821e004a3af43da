// Locks that the extension holds on a relation's behalf, until the transaction ends. They conflict with none
// of the server's own, so neither users nor autovacuum ever wait for one.
#pragma once

#include "pg/server.hpp"

namespace trickle::pg {

enum class Lock : uint16 {
    /// On a stream table: refreshing or altering it. Taken in order of OID.
    Refresh = 0x7401,
    /// On a source: shared to subscribe, exclusive to clean up or to remove capture.
    Feed = 0x7402,
};

void lock(Lock kind, Oid relation, LOCKMODE mode);
bool try_lock(Lock kind, Oid relation, LOCKMODE mode);
/// For a lock under which nothing was changed.
void unlock(Lock kind, Oid relation, LOCKMODE mode);

/// Whether wait points are armed (trickle.wait_points).
extern bool wait_points_enabled;

/// A place where a test can stop this backend, by holding the advisory lock (hashtext('trickle'), hashtext(name)).
void wait_point(const char *name);

} // namespace trickle::pg
