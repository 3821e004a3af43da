#include "relay/checkpoint.hpp"

#include "feed/instance.hpp"
#include "feed/slot.hpp"
#include "pg/fence.hpp"
#include "relay/control.hpp"
#include "relay/log.hpp"

extern "C" {
#include "utils/uuid.h"
}

namespace trickle::relay {

namespace {

constexpr pg::Catalog checkpoints = control("checkpoint");

Checkpoint get_checkpoint(feed::Consumer group, Snapshot snapshot) {
    std::optional<pg::Row> found = checkpoints.find({group}, snapshot);
    if (!found)
        return {group};
    const pg::Row &row = *found;
    return {.group = group,
            .format_version = DatumGetInt32(row[1]),
            .system_identifier = DatumGetUInt64(row[2]),
            .database = row.oid(3),
            .instance = row[4],
            .timeline = row.int8(5),
            .tables_fingerprint = DatumGetUInt64(row[8]),
            .mapping_fingerprint = DatumGetUInt64(row[9]),
            .position = row.int8(10),
            .generation = row.int8(11),
            .tolerated_through = row.int8(12),
            .started_at = row.int8(13),
            .start_frontier = row.is_null(14) ? std::nullopt : std::optional(feed::frontier_from(row[14])),
            .start_mapping = DatumGetUInt64(row[15]),
            .snapshot = row.int8(16),
            .snapshot_epoch = row.int8(17),
            .later_snapshot = row.int8(18),
            .later_snapshot_position = row.int8(19),
            .later_snapshot_epoch = row.int8(20),
            .last_ordinal = row.int8(21)};
}

bool uses_slot(Oid stream) {
    return feed::find_slot_record() &&
           std::ranges::any_of(feed::subscriptions_of(stream), [](const feed::Subscription &each) {
               return feed::find_source(each.source).value_or(feed::Source{}).method == feed::Method::Wal;
           });
}

} // namespace

std::optional<Standing> Standing::find(feed::Consumer id) {
    Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
    std::optional<Standing> standing;
    if (std::optional<Group> group = find_group(id, snapshot))
        standing = {*group, Selection::load(id, snapshot), get_checkpoint(id, snapshot), get_hold(id, snapshot),
                    get_progress(group->stream, snapshot)};
    UnregisterSnapshot(snapshot);
    return standing;
}

Standing Standing::of(const Group &group) {
    std::optional<Standing> standing = find(group.id);
    return standing && standing->group.stream == group.stream ? *standing : of(lock_group(group));
}

const char *Standing::mismatch(bool may_change_timeline) const {
    if (checkpoint.generation == 0)
        return "the database was restored from a dump";
    if (checkpoint.format_version != checkpoint_format_version)
        return "its checkpoint has an unknown format";
    if (checkpoint.system_identifier != GetSystemIdentifier())
        return "its checkpoint is from another cluster";
    if (checkpoint.database != MyDatabaseId || !datumIsEqual(checkpoint.instance, feed::instance_id(), false, UUID_LEN))
        return "its checkpoint is from the database that this one is a copy of";
    // A transformation's effects are in the database, and so are lost or kept together with its checkpoint.
    if (!may_change_timeline && !group.handler &&
        (RecoveryInProgress() || checkpoint.timeline != GetWALInsertionTimeLine()))
        return "its checkpoint is from before a failover or a recovery";
    if (checkpoint.position > progress.head)
        return "its checkpoint is past the end of the stream";
    // The shape of a position that the group has been moved past may be gone.
    if (Era era = era_at(group.stream, checkpoint.position);
        era.position != 0 && (checkpoint.tables_fingerprint != selection.tables_fingerprint(era.shape) ||
                              checkpoint.mapping_fingerprint != selection.mapping_fingerprint(era.shape)))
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
                            : "Call trickle.reset_group() with CHECKPOINT if this server has every commit that the "
                              "consumer has seen, and with RESUME if not."));
    if (const char *reason = loss())
        raise_loss(group, reason);
}

void Standing::save_at(int64 position, int64 last_ordinal) {
    if (get_checkpoint(group.id, nullptr).generation != checkpoint.generation)
        ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
                errmsg("the checkpoint of %s has changed meanwhile", group.description()), errhint("Try again."));
    Shape shape = era_at(group.stream, position).shape;
    bool has_slot = uses_slot(group.stream);
    if (std::exchange(checkpoint.position, position) != position || last_ordinal != 0)
        checkpoint.last_ordinal = last_ordinal;
    checkpoint.generation++;
    checkpoints.put({group.id},
                    {group.id,
                     Int32GetDatum(checkpoint_format_version),
                     UInt64GetDatum(GetSystemIdentifier()),
                     MyDatabaseId,
                     feed::instance_id(),
                     Int64GetDatum(GetWALInsertionTimeLine()),
                     pg::text_or_null(has_slot ? feed::slot_name() : nullptr),
                     pg::text_or_null(has_slot ? feed::plugin_name : nullptr),
                     UInt64GetDatum(selection.tables_fingerprint(shape)),
                     UInt64GetDatum(selection.mapping_fingerprint(shape)),
                     Int64GetDatum(position),
                     Int64GetDatum(checkpoint.generation),
                     Int64GetDatum(checkpoint.tolerated_through),
                     Int64GetDatum(checkpoint.started_at),
                     checkpoint.start_frontier ? feed::frontier_datum(*checkpoint.start_frontier) : pg::NullableValue(),
                     UInt64GetDatum(checkpoint.start_mapping),
                     Int64GetDatum(checkpoint.snapshot),
                     Int64GetDatum(checkpoint.snapshot_epoch),
                     Int64GetDatum(checkpoint.later_snapshot),
                     Int64GetDatum(checkpoint.later_snapshot_position),
                     Int64GetDatum(checkpoint.later_snapshot_epoch),
                     Int64GetDatum(checkpoint.last_ordinal)});
    checkpoint = get_checkpoint(group.id, nullptr);
}

void raise_loss(const Group &group, const char *reason) {
    ereport(ERROR, errcode(pg::reseed_required), errmsg("%s has to be reseeded: %s", group.description(), reason),
            errhint("Call trickle.reset_group() with RESUME, which skips nothing that can still be read."));
    pg_unreachable();
}

} // namespace trickle::relay
