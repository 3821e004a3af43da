// Locks that the extension holds on a relation's behalf, until the transaction ends. They conflict with none
// of the server's own, so neither users nor autovacuum ever wait for one.
#pragma once

#include "pg/server.hpp"
#include "pg/memory.hpp"

namespace trickle::pg {

enum class Lock : uint16 {
    /// On a stream table: refreshing or altering it. Taken in order of OID.
    Refresh = 0x7401,
    /// On a source: shared to subscribe, exclusive to clean up or to remove capture.
    Feed = 0x7402,
    /// On no relation: shared to ask for WAL capture, exclusive to drop the database's slot.
    Slot = 0x7403,
    /// On a stream table: recording its contract.
    Contract = 0x7404,
    /// On a stream table, beside its refresh lock: the mark of a call after which it may be read whole.
    Baseline = 0x7405,
    /// On a stream table: removing output batches.
    Log = 0x7406,
    /// On a hash of an output delta consumer's id: changing it.
    OutputConsumer = 0x7407,
    /// On a consumer's number: giving it out, or moving its cursor.
    Cursor = 0x7408,
    /// On a stream: putting its transactions in order, or changing what it is.
    Order = 0x7409,
    /// On a stream: shared to start a group, exclusive to let go of anything that the stream has kept.
    Retain = 0x740a,
    /// On a group's number: changing its options, checkpoint or lease. Those who hold its partitions share it.
    Group = 0x740b,
    /// On a hash of a name: creating or declaring the object of that name.
    Name = 0x740c,
    /// On the number of a sync's group: writing to its destination, or needing that to stand still.
    Destination = 0x740d,
    /// On a hash of a live query's name: changing what is stored for it, but for its subscriptions.
    Live = 0x740e,
    /// On a role, for a moment: counting its live subscriptions, and adding one.
    Quota = 0x740f,
    /// On one of our sequences, for a moment: taking its next number.
    Sequence = 0x7410,
    /// On no relation: pruning the audit log.
    Audit = 0x7411,
    /// On a stream, shared, for a moment: asks the relay for a position at which a snapshot can stand.
    Cut = 0x7412,
    /// The same: asks it to have every column captured.
    Widen = 0x7413,
    /// On no relation, shared: says that a scheduled refresh which keeps this transaction waiting is to be cancelled.
    Impatient = 0x7414,
    /// On a source: routing its changes.
    Route = 0x7415,
    /// On a seat of a partitioned group, beside a share of its Group lock: changing that lease or its partitions.
    Seat = 0x7416,
    /// On a hash of a role and an id: running the HTTP action of that id, which can be stopped by it.
    Action = 0x7417,
};

void lock(Lock kind, Oid relation, LOCKMODE mode);
bool try_lock(Lock kind, Oid relation, LOCKMODE mode);
/// An exclusive lock that nobody holds for long. It ignores lock_timeout.
void lock_patiently(Lock kind, Oid relation);
/// By this transaction.
bool is_locked(Lock kind, Oid relation, LOCKMODE mode);
/// The other processes that hold it.
Vector<pid_t> holders_of(Lock kind, Oid relation);
/// The processes, in any database, that have a lock for which a holder of this kind is waiting.
Vector<pid_t> blockers_of(Lock kind);
/// For a lock under which nothing was changed.
void unlock(Lock kind, Oid relation, LOCKMODE mode);

/// The Name lock, for a name that is unique within `parent`, or with InvalidOid in the database.
void lock_name(Oid parent, const char *name);
void unlock_name(Oid parent, const char *name);

/// An exclusive lock that lasts until it is released, or a transaction aborts. Only waiting for one needs a
/// transaction.
bool try_lock_for_session(Lock kind, Oid relation);
/// It ignores lock_timeout.
void lock_for_session(Lock kind, Oid relation);
void release_session_locks();

/// For the rest of the transaction. Writers queue behind a request to lock their table, so one from a background
/// process is withdrawn at once if it has to wait for a slow writer.
void shorten_lock_waits();

struct RelationLock {
    Oid relation;
    LOCKMODE mode;
    /// None for the server's own lock.
    std::optional<Lock> kind;
};

/// Takes all or none. Others may need them in any order, so it finds a deadlock before they would, lets go, and starts
/// again.
void lock_together(std::span<RelationLock> locks);

/// Until the transactions have ended that now have a lock in the way of these. Nobody queues behind this.
void wait_for_holders(std::span<const RelationLock> locks);

/// An advisory lock, which users and tests know as (hashtext('trickle'), hashtext(name)).
LOCKTAG advisory_tag(const char *name);

/// trickle.check_invariants, which the tests and the fuzzers set.
inline bool checks_invariants = false;

void report_broken_invariant(const char *invariant);

/// With that setting, says so in the server log unless `holds()`. An error would be caught, and tried again.
template <class Holds>
void check_invariant(const char *invariant, Holds holds) {
    if (checks_invariants && !holds())
        report_broken_invariant(invariant);
}

/// Whether wait points are armed (trickle.wait_points).
extern bool wait_points_enabled;

/// A place where a test can stop this backend, by holding the advisory lock of this name.
void wait_point(const char *name);

} // namespace trickle::pg
