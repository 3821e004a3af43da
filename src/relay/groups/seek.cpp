#include "relay/groups/seek.hpp"

#include "pg/fence.hpp"
#include "relay/delivery/delivery.hpp"
#include "relay/groups/cursor.hpp"
#include "relay/groups/lease.hpp"
#include "relay/log/epochs.hpp"

namespace trickle::relay {

namespace {

[[noreturn]] void refuse_place(const Standing &standing, const char *at, const char *detail) {
    ereport(ERROR, errcode(pg::invalid_position), errmsg("cannot move %s to \"%s\"", standing.group.description(), at),
            errdetail("%s", detail), errhint("The view trickle.streams shows which positions are kept."));
    pg_unreachable();
}

constexpr const char *is_gone = "The stream no longer has all that follows it.";

void require_change(const Standing &standing, const ChangeName &name, const char *change_id) {
    if (!has_change(standing.progress, name))
        ereport(ERROR, errcode(pg::checkpoint_mismatch),
                errmsg("this server's stream \"%s\" does not have change %s", get_rel_name(standing.group.stream),
                       change_id),
                errdetail("It was lost in a failover or a recovery, or is from another stream or database."),
                errhint("The reader has handled changes that may not be in this database. See to those, call "
                        "trickle.reset_group() with RESUME, and go on without naming that change."));
}

/// One within a transaction stands for the place before that.
int64 position_named(const Standing &standing, const char *at) {
    std::optional<ChangeName> name = ChangeName::of(at);
    if (!name) {
        int64 position = 0;
        if (auto [end, error] = std::from_chars(at, at + strlen(at), position); error != std::errc() || *end)
            ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                    errmsg("\"%s\" is neither a position nor a change id", at),
                    errhint("Give the stream_position or the change_id of a row that is not a snapshot's."));
        return position;
    }
    require_change(standing, *name, at);
    std::optional<int64> position = position_of(standing.progress, *name);
    if (!position)
        refuse_place(standing, at, is_gone);
    Standing whole = standing;
    whole.partitions = {};
    return *position - has_rest_of_transaction(whole, {*position, name->ordinal});
}

int64 position_at_time(const Standing &standing, const char *at) {
    const Progress &progress = standing.progress;
    TimestampTz time =
        DatumGetTimestampTz(DirectFunctionCall3(timestamptz_in, CStringGetDatum(at), InvalidOid, Int32GetDatum(-1)));
    if (time < progress.retained_since)
        refuse_place(standing, at, is_gone);
    auto is_later = [&](const Envelope &, const core::TransactionHead &head) { return head.committed_at >= time; };
    return find_position(progress, progress.restarted_at, is_later).value_or(progress.head + 1) - 1;
}

/// Whether the group has acknowledged a later one. Then another reader may have handled more.
bool is_outdated(const Standing &standing, const ChangeName &name) {
    std::optional<Envelope> envelope = find_envelope(standing.group.stream, standing.checkpoint.position);
    if (!envelope || standing.checkpoint.position == standing.checkpoint.started_at || !standing.partitions.empty())
        return false;
    const core::Transaction &last = envelope->open()[standing.checkpoint.position - envelope->first];
    return !last.places.empty() && last.head.commit_lsn > name.commit_lsn;
}

} // namespace

void seek_group(Standing &standing, Start start, const char *at) {
    if (standing.mismatch(true))
        standing.require_sound();
    Checkpoint &checkpoint = standing.checkpoint;
    if (checkpoint.snapshot != 0 || checkpoint.later_snapshot != 0)
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("cannot move %s, which has a snapshot to read", standing.group.description()),
                errhint("Let it acknowledge that, or reset it with LATEST first."));
    int64 position = start == Start::Time ? position_at_time(standing, at) : position_named(standing, at);
    if (position > standing.progress.head)
        refuse_place(standing, at, psprintf("The stream ends at position " INT64_FORMAT ".", standing.progress.head));
    if (int64 piece = standing.hold.last_piece; position < std::min(piece, standing.position()))
        refuse_place(standing, at,
                     psprintf("Its backfill, up to position " INT64_FORMAT
                              ", is not kept once it has been acknowledged.",
                              piece));
    // A schema change that it has been let past does not stop it again.
    checkpoint.tolerated_through = std::max({checkpoint.tolerated_through, standing.hold.skipped_through, position});
    // It may have started after that time.
    if (start == Start::Time)
        checkpoint.start_frontier.reset();
    if (!rewind_group(standing, position, true))
        refuse_place(standing, at, is_gone);
}

void confirm_last_change(const Group &group, const char *change_id) {
    Standing standing = Standing::of(group);
    std::optional<ChangeName> name = ChangeName::of(change_id);
    // A snapshot's ids begin with its epoch.
    auto is_of_snapshot = [&](int64 epoch) {
        return std::string_view(change_id).starts_with(psprintf(INT64_FORMAT ":", epoch));
    };
    if (name)
        require_change(standing, *name, change_id);
    else if (std::string_view id = change_id;
             id.find_first_not_of("0123456789") != id.find(':') || id.find(':') == id.npos)
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("\"%s\" is not a change id", change_id),
                errhint("Give the change_id of the last row that you have handled, or NULL."));
    if (!standing.mismatch() || standing.mismatch(true))
        return;
    standing = Standing::of(lock_group(group));
    if (!standing.mismatch() || (name ? is_outdated(standing, *name)
                                      : !is_of_snapshot(standing.checkpoint.snapshot_epoch) &&
                                            !is_of_snapshot(standing.checkpoint.later_snapshot_epoch)))
        return;
    // Their readers may be at positions that are about to be given out again.
    end_leases(group);
    standing.save_at(standing.checkpoint.position);
}

} // namespace trickle::relay
