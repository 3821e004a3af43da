// How far a group has acknowledged, and the proof that this still means what it did.
#pragma once

#include "feed/source.hpp"
#include "relay/groups/hints.hpp"
#include "relay/partitions/partitions.hpp"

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

/// All that there is to know of a group, as of one moment. If it has partitions, its checkpoint and its hold are here
/// as far on as the slowest of them.
struct Standing {
    Group group;
    Selection selection;
    /// All zeros for a group that came from a dump.
    Checkpoint checkpoint;
    Hold hold;
    Progress progress;
    pg::Vector<Partition> partitions = {};
    /// With one, only the partitions of that seat count.
    std::optional<int> seat = {};
    /// The position at which the checkpoint was stored, and so that of its fingerprints.
    int64 stored_position = checkpoint.position;
    /// With a seat: all of the group's partitions are past this position.
    int64 passed_by_all = 0;

    /// Empty if the group is gone.
    static std::optional<Standing> find(feed::ConsumerId group);
    static Standing of(const Group &group);

    /// The same for one seat's share.
    Standing at_seat(int share) const;
    bool has(const Partition &partition) const { return !seat || partition.seat == *seat; }

    /// What has been found out in reading for it. Without a seat, that is in reading for any.
    Hint hint() const;
    Oid hint_key() const { return seat ? seat_key(group.id, *seat) : group.id; }
    /// With `keeps_delivered`, only its decoding failures.
    void forget_hints(bool keeps_delivered) const;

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
    /// With a seat, it moves that seat's partitions instead.
    void save_at(int64 position, int64 last_ordinal = 0);

  private:
    void follow_partitions();
};

[[noreturn]] void raise_loss(const Group &group, const char *reason);

} // namespace trickle::relay
