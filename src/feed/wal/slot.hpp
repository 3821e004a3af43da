// The database's replication slot, and our own record of how far it has been decoded.
//
// The record commits with the batches, and the slot is only ever confirmed up to it. So a slot that is further on
// was moved by someone else, and has lost changes just as one that is gone.
#pragma once

#include "pg/memory.hpp"

namespace trickle::feed {

inline constexpr const char *plugin_name = "trickle";

const char *slot_name();

struct SlotRecord {
    XLogRecPtr origin;
    XLogRecPtr stored_through;
    Oid database = MyDatabaseId;
};

std::optional<SlotRecord> find_slot_record();
void store_slot_record(const SlotRecord &record);
void remove_slot_record();

bool is_slot_read();

/// The record, if the slot is there and holds every change after it.
std::optional<SlotRecord> find_sound_slot();

/// Whether the database has a slot, or the server room for one.
bool has_room_for_slot();
/// Nobody may be using it. This is not undone by a rollback.
void drop_slot();

/// For a command that may drop the extension. If that is gone when the transaction ends, and the server can have no
/// decoder to notice, so is the slot.
void drop_slot_with_extension();

struct OwnSlot {
    Oid database;
    bool is_in_use;
    int64 held_wal;
};

/// Those of all databases.
pg::Vector<OwnSlot> own_slots();
/// How many bytes this database's slot holds back.
int64 held_wal();

/// The end of the last WAL record that anyone has begun to write.
XLogRecPtr end_of_wal();

} // namespace trickle::feed
