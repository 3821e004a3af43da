#include "table/definition/restore.hpp"

#include "feed/capture/setup.hpp"
#include "pg/session/locks.hpp"
#include "table/definition/guard.hpp"
#include "table/definition/lifecycle.hpp"
#include "table/definition/rule.hpp"
#include "table/rollups/freeze.hpp"
#include "table/rollups/partitioning.hpp"
#include "table/fresh/reads.hpp"

namespace trickle::table {

namespace {

/// The sessions that have restored a table share this lock. It is advisory, so that it outlasts errors, and goes when
/// a pooler resets the session. A transaction that holds the whole restore lets go when it ends.
constexpr const char *restore_lock = "restoring";
bool is_restoring = false;

/// A stream table's changes are captured in another way than a plain one's.
void end_capture(Oid table) {
    pg::lock(pg::Lock::Feed, table, ExclusiveLock);
    if (std::optional<feed::Source> source = feed::find_source(table))
        feed::remove_capture(*source);
}

/// As a migration tool loads a schema, perhaps through a pooler whose session lasts for hours. A dump has its tables
/// near the start and their rules near the end.
bool is_restored_in_one_transaction(Oid table) {
    Relation relation = table_open(table, AccessShareLock);
    bool is_new = relation->rd_createSubid != InvalidSubTransactionId;
    table_close(relation, NoLock);
    return is_new;
}

} // namespace

void adopt(Oid table) {
    Definition definition = definition_in_rule(table);
    end_capture(table);
    store_definition(definition);
    require_self_contained(table);
    if (definition.frozen)
        resume_freezing(definition);
    // The dump's has the custom settings in the clear, and may be in an earlier format.
    store_rule(table, stored_query(table));
    store_state({.table = table, .is_restored = true});
    guard(table);
    fit_loader(definition);
    LOCKTAG tag = pg::advisory_tag(restore_lock);
    bool is_for_session = !is_restored_in_one_transaction(table);
    if (!pg::is_held(tag, ShareLock) || (is_for_session && !is_restoring))
        LockAcquire(&tag, ShareLock, is_for_session, false);
    is_restoring |= is_for_session;
}

void disown(Oid table) {
    pg::lock(pg::Lock::Refresh, table, ExclusiveLock);
    LockRelationOid(table, AccessExclusiveLock);
    if (!find_definition(table))
        return;
    end_capture(table);
    unguard(table);
    fit_loader({.table = table});
    forget(table);
}

bool awaits_restore(Oid table) {
    if (!get_state(table).is_restored)
        return false;
    LOCKTAG tag = pg::advisory_tag(restore_lock);
    return LockAcquire(&tag, ExclusiveLock, false, true) == LOCKACQUIRE_NOT_AVAIL ||
           !LockRelease(&tag, ExclusiveLock, false);
}

void end_restore() {
    if (!std::exchange(is_restoring, false))
        return;
    if (LOCKTAG tag = pg::advisory_tag(restore_lock); pg::is_held(tag, ShareLock))
        LockRelease(&tag, ShareLock, true);
}

} // namespace trickle::table
