// A group's partitions. Each has a place of its own in the stream, and belongs to one seat. A lease on that seat makes
// them its holder's share.
#pragma once

#include "relay/groups/group.hpp"

namespace trickle::relay {

inline constexpr int max_partitions = 256;
/// The seat that no one takes, which has the partitions that have been given up.
inline constexpr int spare_seat = max_partitions;

/// A row of the table `partition`. Written under the lock on its seat, or with the Group lock held exclusively.
struct Partition {
    feed::ConsumerId group;
    int32 number;
    int32 seat;
    int64 position = 0;
    int64 tolerated_through = 0;
};

/// What the options ask for, or zero. Raises if they are not sound.
int partition_count(const pg::Options &options);

/// In order of number. Empty if it is not partitioned.
pg::Vector<Partition> partitions_of(feed::ConsumerId group, Snapshot snapshot = nullptr);
void store_partition(const Partition &partition);
/// Gives it those that its options ask for, all at its checkpoint.
void lay_out_partitions(const Group &group);

/// For the seat's lock, its hint and its task.
inline Oid seat_key(feed::ConsumerId group, int seat) {
    return group + (seat + 1) * FirstNormalObjectId;
}

/// The reverse. A group's own number has no seat.
inline std::pair<feed::ConsumerId, std::optional<int>> seat_of(Oid key) {
    int above = static_cast<int>(key / FirstNormalObjectId);
    return {key % FirstNormalObjectId, above > 0 ? std::optional(above - 1) : std::nullopt};
}

} // namespace trickle::relay
