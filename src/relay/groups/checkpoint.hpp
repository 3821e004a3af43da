// How far a group has acknowledged, and the proof that this still means what it did.
#pragma once

#include "feed/source.hpp"
#include "relay/groups/group.hpp"

namespace trickle::relay {

inline constexpr int checkpoint_format_version = 1;

/// A row of the table `checkpoint`. Written under the group's lock.
struct Checkpoint {
    feed::ConsumerId group;
    int format_version = 0;
    feed::Identity identity = {};
    /// These two are only on record.
    const char *slot = nullptr;
    const char *plugin = nullptr;
    uint64 tables_fingerprint = 0;
    uint64 mapping_fingerprint = 0;
    int64 position = 0;
    int64 store_generation = 0;
    int64 tolerated_through = 0;
    int64 started_at = 0;
    std::optional<core::Frontier> start_frontier = {};
    uint64 start_mapping = 0;
    int64 snapshot = 0;
    int64 snapshot_epoch = 0;
    int64 later_snapshot = 0;
    int64 later_snapshot_position = 0;
    int64 later_snapshot_epoch = 0;
    int64 last_ordinal = 0;
};

/// All that there is to know of a group, as of one moment.
struct Standing {
    Group group;
    Selection selection;
    /// All zeros for a group that came from a dump.
    Checkpoint checkpoint;
    Hold hold;
    Progress progress;

    /// Empty if the group is gone.
    static std::optional<Standing> find(feed::ConsumerId group);
    static Standing of(const Group &group);

    /// There is nothing for it up to here, but for a snapshot that it has yet to acknowledge.
    int64 position() const { return std::max(checkpoint.position, hold.skipped_through); }

    /// Why the checkpoint was not made for this database as it is; null if it was.
    const char *mismatch(bool may_change_timeline = false) const;
    /// The first position that it cannot get past, since changes were lost there. PG_INT64_MAX if there is none.
    int64 gap() const;
    /// Whether what it has yet to read is no longer kept.
    bool is_cut_off() const { return hold.is_cut_off || position() < progress.retained_after; }
    /// Why the stream does not have what comes next for it; null if it has.
    const char *loss() const;
    /// The same for all that is to come, though some can still be read.
    const char *loss_ahead() const;
    /// Raises TK042 or TK041 for those.
    void require_sound() const;

    /// Stores the checkpoint at this position, as made here and now. Raises unless it is the one that was loaded.
    void save_at(int64 position, int64 last_ordinal = 0);
};

[[noreturn]] void raise_loss(const Group &group, const char *reason);

// What reading has found out about a group. Reading writes nothing, so this is in shared memory: a restart forgets
// it, and so may another group's taking its place.

struct Hint {
    /// The last position of which anything has been delivered.
    int64 delivered = 0;
    /// Where a decoding failure has stopped the group.
    int64 failed_at = 0;
    /// That failure hides a change to rows, and not just some of their columns.
    bool lacks_rows = false;
    /// When anything was last delivered.
    TimestampTz read_at = 0;
};

void request_hint_memory();

Hint get_hint(feed::ConsumerId group);
void store_hint(feed::ConsumerId group, const Hint &hint);

} // namespace trickle::relay
