#include "relay/partitions/partitions.hpp"

#include "pg/session/locks.hpp"
#include "relay/control.hpp"

namespace trickle::relay {

namespace {

const ControlTable<Partition> partition_rows("partition", [](Partition &row, pg::Columns &column) {
    column("group_id", row.group);
    column("number", row.number);
    column("seat", row.seat);
    column("stream_position", row.position);
    column("tolerated_through", row.tolerated_through);
});

} // namespace

int partition_count(const pg::Options &options) {
    int count = options.integer("partitions", 0);
    if (count > max_partitions || (count > 0 && strchr(options.text("partitions"), '.')))
        pg::Options::refuse("partitions", psprintf("Give a number from 1 to %d.", max_partitions));
    if (count == 0 && options.has("partition_by"))
        pg::Options::refuse("partition_by", "Give the option \"partitions\" too.");
    return count;
}

pg::Vector<Partition> partitions_of(feed::ConsumerId group, Snapshot snapshot) {
    return partition_rows.select({group}, snapshot);
}

void store_partition(const Partition &partition) {
    pg::check_invariant("a partition is written under the lock on its seat", [&] {
        return pg::is_locked(pg::Lock::Group, partition.group, ExclusiveLock) ||
               pg::is_locked(pg::Lock::Seat, seat_key(partition.group, partition.seat), ExclusiveLock);
    });
    partition_rows.put(partition);
}

void lay_out_partitions(const Group &group) {
    partition_rows.remove({group.id});
    // A transformation has a task for each.
    for (int number = 0; number < partition_count(group.options); number++)
        store_partition({group.id, number, group.handler ? number : spare_seat});
}

} // namespace trickle::relay
