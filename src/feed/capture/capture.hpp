// Capture in the writer's own transaction: by triggers, or by a stream table's refresh.
#pragma once

#include "core/changes/batch.hpp"
#include "feed/source.hpp"

namespace trickle::feed {

/// Records a change of `source`, if anything subscribes to it. The rows are those that the operation has.
void record(Relation source, core::Operation operation, TupleTableSlot *old_row, TupleTableSlot *new_row);

/// In place of any that it has, since two sets would capture each change twice. Returns their stamp.
uint64 add_capture_triggers(const Source &source, uint64 stamp = 0);
void drop_capture_triggers(Oid source);
/// Zero unless they are in working order.
uint64 capture_trigger_stamp(Oid source, Snapshot snapshot);

/// Whether this transaction may have written to the table.
bool has_written(Oid source);

/// Whether it is captured from the WAL, and this transaction has created it. A TRUNCATE then leaves no trace so far.
bool may_hide_truncate(Oid source);

/// Says that a statement which writes is running, until that context goes.
void begin_write(MemoryContext lifetime);
/// A quick test, without which has_uncaptured_rows() cannot hold.
bool may_be_amid_write();
/// Whether a running statement of this backend has changed rows for which the triggers have yet to fire.
bool has_uncaptured_rows(Oid source);

/// Raises if this transaction has changed rows of `source` that the feed does not have yet.
void require_captured(Oid source);

} // namespace trickle::feed
