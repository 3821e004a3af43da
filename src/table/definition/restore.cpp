#include "table/definition/restore.hpp"

#include "feed/capture/setup.hpp"
#include "pg/session/locks.hpp"
#include "pg/ddl/triggers.hpp"
#include "table/definition/lifecycle.hpp"
#include "table/definition/rule.hpp"

extern "C" {
#include "catalog/pg_inherits.h"
}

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
    require_self_contained(table);
    end_capture(table);
    store_definition(definition);
    // The dump's has the custom settings in the clear, and may be in an earlier format.
    store_rule(table, stored_query(table));
    store_state({.table = table, .is_restored = true});
    guard(table);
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

void guard_all() {
    for (const Definition &definition : all_definitions())
        if (pg::exists(definition.table) && guard_stamp(definition.table) == 0) {
            pg::lock(pg::Lock::Refresh, definition.table, ExclusiveLock);
            guard(definition.table);
        }
}

namespace {

constexpr const char *trigger_function = "refuse_write";

} // namespace

void guard(Oid table) {
    if (guard_stamp(table) != 0)
        return;
    pg::drop_triggers(table, trigger_function);
    pg::create_trigger(table, trigger_function, TRIGGER_TYPE_BEFORE,
                       TRIGGER_TYPE_INSERT | TRIGGER_TYPE_UPDATE | TRIGGER_TYPE_DELETE | TRIGGER_TYPE_TRUNCATE, false);
    tie_to_rule(table, true);
}

void unguard(Oid table) {
    pg::drop_triggers(table, trigger_function);
    tie_to_rule(table, false);
}

uint64 guard_stamp(Oid table) {
    return pg::trigger_stamp(table, trigger_function, 1);
}

void require_self_contained(Oid table) {
    if (!pg::is_permanent(table))
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("stream table \"%s\" cannot be unlogged", get_rel_name(table)),
                errhint("Leave it logged: a crash would empty it, but keep its place in the feed."));
    if (has_superclass(table) || find_inheritance_children(table, NoLock) != NIL)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("stream table \"%s\" cannot be a partition, a parent or a child", get_rel_name(table)),
                errhint("Combine it with other tables in a view, with UNION ALL."));
}

} // namespace trickle::table

TRICKLE_SQL_FUNCTION(trickle_refuse_write) {
    if (!CALLED_AS_TRIGGER(fcinfo))
        ereport(ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
                errmsg("function was not called as a trigger"));
    Relation table = reinterpret_cast<TriggerData *>(fcinfo->context)->tg_relation;
    ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
            errmsg("cannot change stream table \"%s\"", RelationGetRelationName(table)),
            errhint("Change the tables that its query reads."));
    PG_RETURN_NULL();
}
