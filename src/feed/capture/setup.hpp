// Building, checking and removing the capture of one source.
#pragma once

#include "feed/source.hpp"

namespace trickle::feed {

/// Until the transaction ends. Every later writer captures as this transaction leaves things.
void lock_out_writers(Oid relation, Method method);

/// Identifies an unbroken run of capture, which a switch of method does not end. Zero if it is broken in a way that
/// DDL can bring about. The rest, such as a lost buffer or slot, shows when the feed is read.
uint64 capture_stamp(Oid relation);

bool is_working(const Source &source);
bool should_be_logged(const Source &source);
/// Says whether a table's writers read its buffer themselves. They could not mend one that a crash has emptied without
/// locking each other out, so it is logged whatever the setting.
extern bool (*is_read_by_writers)(Oid relation);

/// Makes the buffer logged or unlogged, as it should be. The writers must be locked out.
void fit_durability(Oid relation);

// These need the writers locked out, and leave it to the caller to store the source.

/// The source as it is if it works; else with new capture, by triggers or by `Method::Refresh`.
Source working_source(Oid relation, Method method, Oid shared_segment = InvalidOid);

/// Starts a new run of capture, which no reader gets to from the old one. WAL capture gives way to triggers until the
/// decoder is ready.
void rebuild_capture(Source &source, Oid shared_segment = InvalidOid);

/// Removes the source and all that it has. The table itself may be gone.
void remove_capture(const Source &source);

} // namespace trickle::feed
