#include "relay/groups/checkpoint.hpp"

#include "feed/identity.hpp"
#include "feed/wal/slot.hpp"
#include "pg/fence.hpp"
#include "relay/control.hpp"
#include "relay/log/log.hpp"
#include "pg/session/locks.hpp"
#include "relay/log/epochs.hpp"

extern "C" {
#include "utils/uuid.h"
}

namespace trickle::relay {

namespace {

const ControlTable<Checkpoint> checkpoints("checkpoint", [](Checkpoint &row, pg::Columns &column) {
    column("group_id", row.group);
    column("format_version", row.format_version);
    row.identity.bind(column);
    column("slot", row.slot);
    column("plugin", row.plugin);
    column("tables_fingerprint", row.tables_fingerprint);
    column("mapping_fingerprint", row.mapping_fingerprint);
    column("stream_position", row.position);
    column("generation", row.store_generation);
    column("tolerated_through", row.tolerated_through);
    column("started_at", row.started_at);
    column("start_frontier", row.start_frontier);
    column("start_mapping", row.start_mapping);
    column("snapshot_id", row.snapshot);
    column("snapshot_epoch", row.snapshot_epoch);
    column("later_snapshot_id", row.later_snapshot);
    column("later_snapshot_position", row.later_snapshot_position);
    column("later_snapshot_epoch", row.later_snapshot_epoch);
    column("last_ordinal", row.last_ordinal);
});

Checkpoint get_checkpoint(feed::ConsumerId group, Snapshot snapshot) {
    return checkpoints.find({group}, snapshot).value_or(Checkpoint{group});
}

bool uses_slot(Oid stream) {
    return feed::find_slot_record() &&
           std::ranges::any_of(feed::subscriptions_of(stream), [](const feed::Subscription &each) {
               return feed::find_source(each.source).value_or(feed::Source{}).method == feed::Method::Wal;
           });
}

} // namespace

std::optional<Standing> Standing::find(feed::ConsumerId id) {
    Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
    std::optional<Standing> standing;
    if (std::optional<Group> group = find_group(id, snapshot))
        standing = {*group,
                    Selection::load(id, snapshot),
                    get_checkpoint(id, snapshot),
                    get_hold(id, snapshot),
                    get_progress(group->stream, snapshot),
                    group->options.has("partitions") ? partitions_of(id, snapshot) : pg::Vector<Partition>()};
    UnregisterSnapshot(snapshot);
    if (standing)
        standing->follow_partitions();
    return standing;
}

void Standing::follow_partitions() {
    int64 acknowledged = PG_INT64_MAX, tolerated = PG_INT64_MAX, skipped = PG_INT64_MAX;
    for (const Partition &each : partitions)
        if (has(each)) {
            int64 skip = each.number < hold.partition_skips.size() ? hold.partition_skips[each.number] : 0;
            acknowledged = std::min(acknowledged, each.position);
            tolerated = std::min(tolerated, each.tolerated_through);
            skipped = std::min(skipped, std::max(each.position, skip));
        }
    if (acknowledged == PG_INT64_MAX)
        return;
    checkpoint.tolerated_through = std::max(checkpoint.tolerated_through, tolerated);
    if (acknowledged >= checkpoint.position) {
        checkpoint.position = acknowledged;
        checkpoint.snapshot = checkpoint.last_ordinal = 0;
    }
    if (acknowledged >= checkpoint.later_snapshot_position)
        checkpoint.later_snapshot = 0;
    // The position that it has acknowledged may be a marker that pauses it, which a skip would pass.
    if (skipped > checkpoint.position)
        hold.skipped_through = std::max(hold.skipped_through, skipped);
}

Standing Standing::at_seat(int share) const {
    Standing part = *this;
    if (!partitions.empty())
        part.seat = share;
    part.passed_by_all = position() - (checkpoint.snapshot != 0);
    part.follow_partitions();
    return part;
}

Hint Standing::hint() const {
    Hint all = get_hint(hint_key());
    for (int share = 0; !seat && share < partitions.size(); share++) {
        Hint one = get_hint(seat_key(group.id, share));
        all.delivered = std::max(all.delivered, one.delivered);
        all.reached = std::max(all.reached, one.reached);
        all.read_at = std::max(all.read_at, one.read_at);
        if (one.failed_at >= position() && (all.failed_at < position() || one.failed_at > all.failed_at)) {
            all.failed_at = one.failed_at;
            all.lacks_rows = one.lacks_rows;
            all.is_undecided = one.is_undecided;
        }
    }
    return all;
}

void Standing::forget_hints(bool keeps_delivered) const {
    auto forget = [&](Hint &hint) {
        hint = keeps_delivered ? hint : Hint{};
        hint.failed_at = 0;
    };
    change_hint(group.id, forget);
    for (int share = 0; share < partition_count(group.options); share++)
        change_hint(seat_key(group.id, share), forget);
}

Standing Standing::of(const Group &group) {
    std::optional<Standing> standing = find(group.id);
    return standing && standing->group.stream == group.stream ? *standing : of(lock_group(group));
}

const char *Standing::mismatch(bool may_change_timeline) const {
    if (checkpoint.store_generation == 0)
        return "the database was restored from a dump";
    if (checkpoint.format_version != checkpoint_format_version)
        return "its checkpoint has an unknown format";
    feed::Identity::Difference differs = checkpoint.identity.difference();
    // The checkpoint at a sync's destination names the cluster too.
    if (differs.cluster && (differs.database || group.is_sync))
        return "its checkpoint is from another cluster";
    if (differs.database)
        return "its checkpoint is from the database that this one is a copy of";
    // A transformation's effects are in the database, and so are lost or kept together with its checkpoint.
    if (!may_change_timeline && !group.handler && (differs.timeline || differs.cluster) &&
        !has_all_delivered_since(progress, checkpoint.identity))
        return "its checkpoint is from before a failover or a recovery";
    if (checkpoint.position > progress.head)
        return "its checkpoint is past the end of the stream";
    // The shape of a position that the group has been moved past may be gone.
    if (SchemaVersion version = schema_version_at(group.stream, stored_position);
        version.position != 0 && (checkpoint.tables_fingerprint != selection.tables_fingerprint(version.shape) ||
                                  checkpoint.mapping_fingerprint != selection.mapping_fingerprint(version.shape)))
        return "its checkpoint was made for other tables or columns";
    return nullptr;
}

int64 Standing::gap() const {
    return gap_after(progress, std::max(position(), checkpoint.tolerated_through));
}

const char *Standing::loss() const {
    return is_cut_off() || gap() == position() + 1 ? loss_ahead() : nullptr;
}

const char *Standing::loss_ahead() const {
    if (gap() != PG_INT64_MAX)
        return progress.restart_reason ? progress.restart_reason : "the stream has been started anew";
    return is_cut_off() ? "it fell further behind than trickle.max_retention allows" : nullptr;
}

void Standing::require_sound() const {
    if (const char *reason = mismatch())
        ereport(ERROR, errcode(pg::checkpoint_mismatch), errmsg("%s cannot go on: %s", group.description(), reason),
                errhint(mismatch(true) || loss_ahead()
                            ? "Call trickle.reset_group() with RESUME, which skips nothing that can still be read."
                            : "Give trickle.acquire_lease() the last change that the reader has handled. Or call "
                              "trickle.reset_group(): with CHECKPOINT if this server has every commit that the "
                              "reader has seen, and with RESUME if not."));
    if (const char *reason = loss())
        raise_loss(group, reason);
}

void Standing::save_at(int64 position, int64 last_ordinal) {
    if (seat) {
        for (Partition &each : partitions)
            if (has(each) && each.position < position) {
                each.position = position;
                each.tolerated_through = checkpoint.tolerated_through;
                store_partition(each);
            }
        return follow_partitions();
    }
    pg::check_invariant("a checkpoint is written under its Group lock, and never past the head", [&] {
        return pg::is_locked(pg::Lock::Group, group.id, ExclusiveLock) && position <= get_progress(group.stream).head;
    });
    if (get_checkpoint(group.id, nullptr).store_generation != checkpoint.store_generation)
        ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
                errmsg("the checkpoint of %s has changed meanwhile", group.description()), errhint("Try again."));
    Shape shape = schema_version_at(group.stream, position).shape;
    bool has_slot = uses_slot(group.stream);
    if (std::exchange(checkpoint.position, position) != position || last_ordinal != 0)
        checkpoint.last_ordinal = last_ordinal;
    stored_position = position;
    checkpoint.store_generation++;
    checkpoint.format_version = checkpoint_format_version;
    checkpoint.identity = feed::Identity::present();
    checkpoint.slot = has_slot ? feed::slot_name() : nullptr;
    checkpoint.plugin = has_slot ? feed::plugin_name : nullptr;
    checkpoint.tables_fingerprint = selection.tables_fingerprint(shape);
    checkpoint.mapping_fingerprint = selection.mapping_fingerprint(shape);
    checkpoints.put(checkpoint);
}

void raise_loss(const Group &group, const char *reason) {
    ereport(ERROR, errcode(pg::reseed_required), errmsg("%s has to be reseeded: %s", group.description(), reason),
            errhint("Call trickle.reset_group() with RESUME, which skips nothing that can still be read."));
    pg_unreachable();
}

} // namespace trickle::relay
