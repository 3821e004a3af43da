// Turning changed rows into feed entries.
#pragma once

#include "core/batch.hpp"
#include "pg/server.hpp"

namespace trickle::feed {

/// Records a change of `source`, if anything subscribes to it. The rows are those that the operation has.
void record(Relation source, core::Operation operation, TupleTableSlot *old_row, TupleTableSlot *new_row);

void add_capture_triggers(Oid source);
void drop_capture_triggers(Relation source);
/// A number that changes if the triggers are ever disabled or replaced; zero unless they are in working order.
uint64 capture_trigger_stamp(Relation source);

/// Raises if a statement of this backend has changed rows of `source` that are not captured yet.
void require_captured(Oid source);

} // namespace trickle::feed
