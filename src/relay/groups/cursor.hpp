// Moving a group's checkpoint. The caller holds the group's lock, and but for acknowledge() shares the Retain lock.
#pragma once

#include "relay/groups/policy.hpp"

namespace trickle::relay {

/// Stores what the names in its options stand for now. Its changes stay in their partitions, unless those are new.
void resolve_selection(const Stream &stream, Standing &standing, bool has_new_partitions = false);
/// The same, but if they stand for nothing it warns, and keeps what it had. Returns whether they now stand for other
/// tables or columns, as after one was replaced by a copy. With `keeps_old` it also goes on getting what it got.
bool reload_selection(const Stream &stream, Standing &standing, bool keeps_old = false);

/// Puts it where a new group with this start would be. Its snapshot lacks the tables that are `left_out`.
void start_group(const Stream &stream, Standing &standing, Start start, std::span<const Oid> left_out = {});
/// The same, on record as a reseed.
void reseed_group(const Stream &stream, Standing &standing, Start start, const char *reason,
                  std::span<const Oid> left_out = {});

void count_reseed(Group &group, const char *reason);

/// Has it get a new snapshot once it has read its backlog. It takes the group's Cursor lock. The rows of the tables
/// `in_pieces`, which are among those left out, are stored at the same position, and follow as backfills.
void queue_snapshot(const Stream &stream, Standing &standing, std::span<const Oid> left_out = {},
                    std::span<const Oid> in_pieces = {});

/// Moves it there, if all that follows the position is still kept. Returns whether it did.
bool rewind_group(Standing &standing, int64 position, bool may_precede_start = false);

/// Gives it the partitions that its options now ask for. Raises unless those that it has are level. Its selection is
/// still the one by which they were read.
void repartition(Standing &standing);

/// Lets it past the schema changes and decoding failures so far, if one has stopped it; with `looks_ahead`, also if
/// one is going to. If they hide changes to rows, a group that began with a snapshot gets another after
/// its backlog.
void resume_group(const Stream &stream, Standing &standing, bool looks_ahead);

/// Raises TK046 for a position that is behind the checkpoint, or that the group cannot have read.
void acknowledge(Standing &standing, int64 position);

} // namespace trickle::relay
