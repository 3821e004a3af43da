#include "feed/capture/method.hpp"

#include "feed/buffers/buffer.hpp"
#include "feed/capture/capture.hpp"
#include "feed/wal/drain.hpp"
#include "feed/capture/setup.hpp"
#include "feed/wal/slot.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/process.hpp"
#include "pg/session/roles.hpp"

namespace trickle::feed {

namespace {

void require_decodable(std::span<const Oid> tables) {
    auto refuse = [](int code, const char *need, const char *hint) {
        ereport(ERROR, errcode(code), errmsg("WAL capture needs %s", need), errhint("%s", hint));
    };
    if (wal_level < WAL_LEVEL_LOGICAL)
        refuse(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "wal_level = logical", "Set it, and restart the server.");
    if (!has_room_for_slot())
        refuse(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED, "a free replication slot", "Increase max_replication_slots.");
    if (!can_decode())
        refuse(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "the library to be preloaded",
               "Add trickle to shared_preload_libraries, and restart the server.");
    for (Oid table : tables)
        if (!pg::is_permanent(table))
            refuse(ERRCODE_WRONG_OBJECT_TYPE, psprintf("table \"%s\" to be logged", get_rel_name(table)),
                   "Leave it to triggers, or use ALTER TABLE ... SET LOGGED.");
    pg::lock(pg::Lock::Slot, InvalidOid, ShareLock);
    decoder.summon();
    if (worker::stays_locked_out())
        refuse(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED, "a background worker", "Increase max_worker_processes.");
}

/// Raises if a publication would then make the server refuse the table's updates.
void log_old_rows(Oid relation) {
    Relation table = table_open(relation, NoLock);
    if (table->rd_rel->relreplident != REPLICA_IDENTITY_FULL) {
        ereport(NOTICE, errmsg("setting REPLICA IDENTITY FULL on table \"%s\"", RelationGetRelationName(table)),
                errdetail("Its consumers need the old rows, which the WAL has only then."));
        pg::set_full_replica_identity(relation);
        CheckCmdReplicaIdentity(table, CMD_UPDATE);
        CheckCmdReplicaIdentity(table, CMD_DELETE);
    }
    table_close(table, NoLock);
}

void switch_to_wal(Source &source, XLogRecPtr origin) {
    if (!source.is_logged)
        set_buffer_logged(source, true);
    drop_capture_triggers(source.relation);
    source.method = Method::Wal;
    source.proof = origin;
}

void ask_for_wal(Oid relation, std::optional<XLogRecPtr> origin) {
    lock_out_writers(relation, Method::Trigger);
    log_old_rows(relation);
    Source source = working_source(relation, Method::Trigger);
    source.wants_wal = true;
    if (origin && source.method == Method::Trigger)
        switch_to_wal(source, *origin);
    store_source(source);
}

bool may_have_truncated(Oid relation) {
    Relation table = table_open(relation, NoLock);
    // One that this transaction has created is truncated in place, which leaves no trace.
    bool may_have = pg::has_new_file(table) || table->rd_createSubid != InvalidSubTransactionId;
    table_close(table, NoLock);
    return may_have;
}

void switch_to_triggers(Oid relation) {
    lock_out_writers(relation, Method::Trigger);
    std::optional<Source> source = find_source(relation);
    if (!source || !source->wants_wal)
        return;
    if (!source->is_read) {
        remove_capture(*source);
        return;
    }
    if (source->method == Method::Wal && (has_written(relation) || may_have_truncated(relation)))
        ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
                errmsg("cannot stop WAL capture of table \"%s\" in a transaction that has changed it",
                       get_rel_name(relation)),
                errhint("Commit the changes first."));
    bool is_drained = drain(*source, latest_frontier()) == Drain::Done;
    source->wants_wal = false;
    if (!is_drained) {
        ereport(WARNING, errmsg("could not take the last changes of table \"%s\" from the WAL", get_rel_name(relation)),
                errdetail("The stream tables that read it will be rebuilt."));
        rebuild_capture(*source);
    } else if (source->method == Method::Wal) {
        source->method = Method::Trigger;
        source->proof = add_capture_triggers(*source);
    }
    store_source(*source);
}

/// In a transaction of its own, changes a source that wants WAL capture and has this method.
template <class Change>
ErrorData *change_unless_busy(Oid relation, Method method, Change change) {
    return pg::try_transaction([&] {
        pg::shorten_lock_waits();
        pg::lock(pg::Lock::Feed, relation, ShareLock);
        LockRelationOid(relation, ShareRowExclusiveLock);
        // Capture that has failed is for a repair to notice.
        if (std::optional<Source> source = find_source(relation);
            source && source->wants_wal && source->method == method && is_working(*source)) {
            change(*source);
            store_source(*source);
        }
    });
}

} // namespace

void set_method(Oid relation, std::span<const Oid> tables, Method method, bool is_deferred) {
    std::optional<XLogRecPtr> origin;
    if (method == Method::Wal)
        require_decodable(tables);
    if (is_deferred)
        ask_for_decoder();
    else if (method == Method::Wal) {
        // A new slot waits for every transaction that has written, and so would for this one.
        origin = TransactionIdIsValid(GetTopTransactionIdIfAny()) ? decoded_origin() : await_decoder();
        if (!origin)
            ereport(NOTICE, errmsg("WAL capture will start once the transactions that are running now have ended"),
                    errdetail("Triggers capture the changes until then."));
    }
    // Most of the backlog goes while the writers still run.
    if (std::optional<Source> source = method == Method::Trigger ? find_source(tables[0]) : std::nullopt)
        drain(*source, latest_frontier());
    for (Oid table : tables)
        pg::lock(pg::Lock::Feed, table, ShareLock);
    // Writers come through the parent, and then take its partitions in any order.
    LockRelationOid(relation, ShareRowExclusiveLock);
    for (Oid table : tables)
        if (method == Method::Wal)
            ask_for_wal(table, origin);
        else
            switch_to_triggers(table);
    pg::wait_point("capture_switched");
}

bool is_wal_wanted() {
    return pg::is_installed() && std::ranges::any_of(all_sources(), &Source::wants_wal);
}

void ask_for_decoder() {
    pg::lock(pg::Lock::Slot, InvalidOid, ShareLock);
    if (can_decode())
        decoder.summon();
    else
        drop_slot();
}

void finish_switch_to_wal(Oid relation, XLogRecPtr origin) {
    ErrorData *error = change_unless_busy(relation, Method::Trigger, [&](Source &source) {
        log_old_rows(relation);
        switch_to_wal(source, origin);
    });
    if (error == nullptr || pg::is_busy(error))
        return;
    change_unless_busy(relation, Method::Trigger, [&](Source &source) {
        ereport(WARNING, errcode(error->sqlerrcode),
                errmsg("table \"%s\" stays with trigger capture: %s", get_rel_name(relation), error->message));
        source.wants_wal = false;
    });
}

void fall_back_to_triggers(Oid relation) {
    // Most of the backlog goes while the writers still run.
    pg::try_transaction([&] { drain(find_source(relation).value_or(Source{}), latest_frontier()); });
    change_unless_busy(relation, Method::Wal, [&](Source &source) {
        if (drain(source, latest_frontier()) != Drain::Done)
            return;
        source.method = Method::Trigger;
        source.proof = add_capture_triggers(source);
    });
}

} // namespace trickle::feed
