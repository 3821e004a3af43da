#include "pg/locks.hpp"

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

void wait_without_limit(const LOCKTAG &tag, LOCKMODE mode, bool is_for_session) {
    int timeout = std::exchange(LockTimeout, 0);
    PG_TRY();
    { LockAcquire(&tag, mode, is_for_session, false); }
    PG_FINALLY();
    { LockTimeout = timeout; }
    PG_END_TRY();
}

uint32 hash_text(const char *string) {
    return DatumGetUInt32(DirectFunctionCall1Coll(hashtext, C_COLLATION_OID, CStringGetTextDatum(string)));
}

} // namespace

void lock(Lock kind, Oid relation, LOCKMODE mode) {
    acquire(kind, relation, mode, false);
}

bool try_lock(Lock kind, Oid relation, LOCKMODE mode) {
    return acquire(kind, relation, mode, true);
}

bool is_locked(Lock kind, Oid relation, LOCKMODE mode) {
    return is_held(tag_of(kind, relation), mode);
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
    set_config_option("lock_timeout", "20ms", PGC_SUSET, PGC_S_OVERRIDE, GUC_ACTION_LOCAL, true, 0, false);
}

LOCKTAG advisory_tag(const char *name) {
    constexpr uint16 two_key_advisory_lock = 2;
    LOCKTAG tag;
    SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, hash_text("trickle"), hash_text(name), two_key_advisory_lock);
    return tag;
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
