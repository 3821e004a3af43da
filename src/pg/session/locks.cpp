#include "pg/session/locks.hpp"

#include "pg/fence.hpp"
#include "pg/session/settings.hpp"
#include "core/hash.hpp"

extern "C" {
#include "utils/timeout.h"
}

namespace trickle::pg {

bool wait_points_enabled = false;

namespace {

LOCKTAG tag_of(Lock kind, Oid relation) {
    LOCKTAG tag;
    SET_LOCKTAG_OBJECT(tag, MyDatabaseId, RelationRelationId, relation, static_cast<uint16>(kind));
    return tag;
}

bool acquire(Lock kind, Oid relation, LOCKMODE mode, bool only_try) {
    LOCKTAG tag = tag_of(kind, relation);
    if (LockAcquire(&tag, mode, false, only_try) == LOCKACQUIRE_NOT_AVAIL)
        return false;
    AcceptInvalidationMessages();
    return true;
}

/// Outside a transaction, nothing else takes a process off the lock's queue when the postmaster's death ends it.
void end_wait(int, Datum timeout) {
    LockErrorCleanup();
    LockTimeout = DatumGetInt32(timeout);
}

void wait_without_limit(const LOCKTAG &tag, LOCKMODE mode, bool is_for_session) {
    int timeout = std::exchange(LockTimeout, 0);
    PG_ENSURE_ERROR_CLEANUP(end_wait, Int32GetDatum(timeout));
    { LockAcquire(&tag, mode, is_for_session, false); }
    PG_END_ENSURE_ERROR_CLEANUP(end_wait, Int32GetDatum(timeout));
    LockTimeout = timeout;
}

/// By itself the server looks for a deadlock once in each wait, and whoever finds it is the one to fail.
void lock_watchfully(const RelationLock &wanted) {
    static const TimeoutId timer = RegisterTimeout(USER_TIMEOUT, CheckDeadLockAlert);
    int interval = std::clamp(DeadlockTimeout / 4, 1, 50);
    // It would be logged after each look.
    bool logs_waits = std::exchange(log_lock_waits, false);
    enable_timeout_every(timer, TimestampTzPlusMilliseconds(GetCurrentTimestamp(), interval), interval);
    PG_TRY();
    {
        if (wanted.kind)
            lock(*wanted.kind, wanted.relation, wanted.mode);
        else
            LockRelationOid(wanted.relation, wanted.mode);
    }
    PG_FINALLY();
    {
        disable_timeout(timer, false);
        log_lock_waits = logs_waits;
    }
    PG_END_TRY();
}

Oid name_key(Oid parent, const char *name) {
    return static_cast<Oid>(core::hash_bytes(name, parent));
}

uint32 hash_text(const char *string) {
    return DatumGetUInt32(DirectFunctionCall1Coll(hashtext, C_COLLATION_OID, CStringGetTextDatum(string)));
}

} // namespace

void lock(Lock kind, Oid relation, LOCKMODE mode) {
    acquire(kind, relation, mode, false);
}

void lock_name(Oid parent, const char *name) {
    lock(Lock::Name, name_key(parent, name), ExclusiveLock);
}

void unlock_name(Oid parent, const char *name) {
    unlock(Lock::Name, name_key(parent, name), ExclusiveLock);
}

bool try_lock(Lock kind, Oid relation, LOCKMODE mode) {
    return acquire(kind, relation, mode, true);
}

void lock_patiently(Lock kind, Oid relation) {
    wait_without_limit(tag_of(kind, relation), ExclusiveLock, false);
}

bool is_locked(Lock kind, Oid relation, LOCKMODE mode) {
    return is_held(tag_of(kind, relation), mode);
}

Vector<pid_t> holders_of(Lock kind, Oid relation) {
    LOCKTAG tag = tag_of(kind, relation);
    const LockData *all = GetLockStatusData();
    Vector<pid_t> holders;
    for (const LockInstanceData &each : std::span(all->locks, all->nelements))
        if (each.holdMask != 0 && each.pid != MyProcPid && memcmp(&each.locktag, &tag, sizeof tag) == 0)
            holders.push_back(each.pid);
    return holders;
}

Vector<pid_t> blockers_of(Lock kind) {
    const LockData *data = GetLockStatusData();
    std::span all(data->locks, data->nelements);
    Vector<pid_t> holders, blockers;
    for (const LockInstanceData &each : all)
        if (each.locktag.locktag_type == LOCKTAG_OBJECT && each.locktag.locktag_field4 == static_cast<uint16>(kind))
            holders.push_back(each.pid);
    for (const LockInstanceData &wait : all)
        for (const LockInstanceData &each :
             wait.waitLockMode != NoLock && holders.contains(wait.pid) ? all : all.first(0))
            if (each.holdMask != 0 && memcmp(&each.locktag, &wait.locktag, sizeof wait.locktag) == 0)
                blockers.intern(each.pid);
    return blockers;
}

void unlock(Lock kind, Oid relation, LOCKMODE mode) {
    LOCKTAG tag = tag_of(kind, relation);
    LockRelease(&tag, mode, false);
}

bool try_lock_for_session(Lock kind, Oid relation) {
    LOCKTAG tag = tag_of(kind, relation);
    return LockAcquire(&tag, ExclusiveLock, true, true) != LOCKACQUIRE_NOT_AVAIL;
}

void lock_for_session(Lock kind, Oid relation) {
    wait_without_limit(tag_of(kind, relation), ExclusiveLock, true);
}

void release_session_locks() {
    LockReleaseSession(DEFAULT_LOCKMETHOD);
}

void shorten_lock_waits() {
    set_for_transaction("lock_timeout", "20ms");
}

void lock_together(std::span<RelationLock> locks) {
    TimestampTz start = GetCurrentTimestamp();
    for (size_t taken = 0; taken < locks.size();) {
        // The one that was busy is waited for while we hold no other.
        std::swap(locks[0], locks[std::exchange(taken, 0)]);
        ErrorData *error = attempt([&] {
            for (; taken < locks.size(); taken++)
                lock_watchfully(locks[taken]);
        });
        if (error && (taken == 0 || error->sqlerrcode != ERRCODE_T_R_DEADLOCK_DETECTED ||
                      (LockTimeout > 0 && TimestampDifferenceExceeds(start, GetCurrentTimestamp(), LockTimeout))))
            ReThrowError(error);
    }
}

void wait_for_holders(std::span<const RelationLock> locks) {
    for (const RelationLock &wanted : locks) {
        LOCKTAG tag;
        SET_LOCKTAG_RELATION(tag, MyDatabaseId, wanted.relation);
        WaitForLockers(wanted.kind ? tag_of(*wanted.kind, wanted.relation) : tag, wanted.mode, false);
    }
}

LOCKTAG advisory_tag(const char *name) {
    constexpr uint16 two_key_advisory_lock = 2;
    LOCKTAG tag;
    SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, hash_text("trickle"), hash_text(name), two_key_advisory_lock);
    return tag;
}

void report_broken_invariant(const char *invariant) {
    ereport(LOG_SERVER_ONLY, errmsg("trickle invariant broken: %s", invariant), errbacktrace());
}

void wait_point(const char *name) {
    if (!wait_points_enabled)
        return;
    LOCKTAG tag = advisory_tag(name);

    // Workers give up on other locks quickly, but must stay here for as long as the test wants.
    wait_without_limit(tag, ShareLock, false);
    LockRelease(&tag, ShareLock, false);
}

} // namespace trickle::pg
