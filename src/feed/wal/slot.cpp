#include "feed/wal/slot.hpp"

#include "pg/catalog/catalog.hpp"
#include "pg/session/shared_memory.hpp"
#include "feed/wal/drain.hpp"

extern "C" {
#include "access/xlog_internal.h"
}

namespace trickle::feed {

namespace {

const pg::Catalog<SlotRecord> records("slot", [](SlotRecord &row, pg::Columns &column) {
    column("database", row.database);
    column("origin", row.origin, PG_LSNOID);
    column("stored_through", row.stored_through, PG_LSNOID);
});

const char *slot_name_for(Oid database) {
    return psprintf("trickle_%u", database);
}

struct SlotState {
    ReplicationSlotPersistentData data;
    bool is_active;
};

pg::Vector<SlotState> all_slots() {
    pg::Vector<SlotState> slots;
    LWLockAcquire(ReplicationSlotControlLock, LW_SHARED);
    for (int i = 0; i < max_replication_slots; i++)
        if (ReplicationSlot &slot = ReplicationSlotCtl->replication_slots[i]; slot.in_use)
            slots.push_back(pg::with_spinlock(slot.mutex, [&] { return SlotState{slot.data, slot.active_pid != 0}; }));
    LWLockRelease(ReplicationSlotControlLock);
    return slots;
}

std::optional<SlotState> find_slot() {
    const char *name = slot_name();
    for (const SlotState &slot : all_slots())
        if (strcmp(NameStr(slot.data.name), name) == 0)
            return slot;
    return std::nullopt;
}

bool is_ours(const ReplicationSlotPersistentData &slot) {
    return strcmp(NameStr(slot.plugin), plugin_name) == 0 &&
           strcmp(NameStr(slot.name), slot_name_for(slot.database)) == 0;
}

} // namespace

const char *slot_name() {
    return slot_name_for(MyDatabaseId);
}

std::optional<SlotRecord> find_slot_record() {
    return records.find({MyDatabaseId});
}

void store_slot_record(const SlotRecord &record) {
    records.put(record);
}

void remove_slot_record() {
    records.remove({});
}

std::optional<SlotRecord> find_sound_slot() {
    // The slot first: the decoder moves it only after the record.
    std::optional<SlotState> slot = find_slot();
    std::optional<SlotRecord> record = find_slot_record();
    bool is_sound = slot && record && is_ours(slot->data) && slot->data.persistency == RS_PERSISTENT &&
                    !pg::is_invalidated(slot->data) && slot->data.confirmed_flush <= record->stored_through;
    return is_sound ? record : std::nullopt;
}

bool is_slot_read() {
    std::optional<SlotState> slot = find_slot();
    return slot && slot->is_active;
}

bool has_room_for_slot() {
    return find_slot() || all_slots().size() < max_replication_slots;
}

void drop_slot() {
    if (find_slot())
        ReplicationSlotDrop(slot_name(), true);
}

void drop_slot_with_extension() {
    static bool is_registered = false, is_due = false;
    static Oid extension = InvalidOid;
    // The same transaction may create the extension again.
    extension = is_due ? extension : get_extension_oid("trickle", true);
    is_due = !can_decode() && find_slot();
    if (!is_due || std::exchange(is_registered, true))
        return;
    RegisterXactCallback(
        [](XactEvent event, void *) {
            if (std::exchange(is_due, false) && (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE) &&
                get_extension_oid("trickle", true) != extension)
                drop_slot();
        },
        nullptr);
}

pg::Vector<OwnSlot> own_slots() {
    pg::Vector<OwnSlot> own;
    for (const SlotState &slot : all_slots())
        if (XLogRecPtr start = slot.data.restart_lsn; is_ours(slot.data))
            own.push_back({slot.data.database, slot.is_active, start ? static_cast<int64>(end_of_wal() - start) : 0});
    return own;
}

int64 held_wal() {
    pg::Vector<OwnSlot> slots = own_slots();
    const OwnSlot *own = std::ranges::find(slots, MyDatabaseId, &OwnSlot::database);
    return own == slots.end() ? 0 : own->held_wal;
}

XLogRecPtr end_of_wal() {
    // That is where the next record would begin: on a new page, past a header which is not there yet.
    XLogRecPtr next = GetXLogInsertRecPtr();
    Size header = XLogSegmentOffset(next, wal_segment_size) < XLOG_BLCKSZ ? SizeOfXLogLongPHD : SizeOfXLogShortPHD;
    return next % XLOG_BLCKSZ == header ? next - header : next;
}

} // namespace trickle::feed
