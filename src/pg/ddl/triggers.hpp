// The extension's internal triggers, each of which calls a function in the store schema.
#pragma once

#include "pg/memory.hpp"

namespace trickle::pg {

/// It fires in every replication role. With `stamp`, that is what trigger_stamp() gives until it is altered.
void create_trigger(Oid table, const char *function, int16 timing, int16 events, bool for_each_row,
                    Node *condition = nullptr, uint64 stamp = 0);

/// Like creating them, this waits for the table's writers but not for its readers.
void drop_triggers(Oid table, const char *function);

/// A number that changes if the triggers are ever disabled or replaced. Zero unless there are `count` of them, all
/// in working order.
uint64 trigger_stamp(Oid table, const char *function, int count, Snapshot snapshot = nullptr);

bool is_in_trigger();

} // namespace trickle::pg
