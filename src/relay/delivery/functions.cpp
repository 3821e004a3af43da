// The SQL functions that a consumer calls in its loop.
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/process.hpp"
#include "relay/arguments.hpp"
#include "relay/groups/cursor.hpp"
#include "relay/delivery/delivery.hpp"
#include "relay/groups/lease.hpp"
#include "relay/log/worker.hpp"
#include "table/refresh/refresh.hpp"
#include "relay/groups/seek.hpp"
#include "relay/insertions/dead_letters.hpp"

namespace trickle::relay {

namespace {

/// A commit under WAL capture wakes nobody.
constexpr core::Microseconds poll_period = 50 * core::millisecond;

Standing readable_standing(const Group &group) {
    Standing standing = Standing::of(group);
    standing.require_sound();
    if (standing.group.is_paused)
        ereport(ERROR, errcode(pg::group_paused), errmsg("%s is paused", group.description()),
                errhint("Call trickle.alter_group() with ACTIVE to go on."));
    return standing;
}

/// For a reader that has got nothing.
void raise_if_stuck(const Standing &standing, const Delivered &delivered) {
    if (delivered.stop)
        delivered.stop->raise(standing.group);
    if (const Progress &progress = standing.progress; progress.error)
        ereport(
            ERROR,
            errcode(progress.is_denied ? ERRCODE_INSUFFICIENT_PRIVILEGE : ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
            errmsg("stream \"%s\" cannot go on: %s", get_rel_name(progress.stream), progress.error),
            errhint(
                "Undo the cause, or give it other tables with trickle.alter_stream(). It then goes on where it was."));
}

/// Whether the group has acknowledged a change that follows the place.
bool is_before_checkpoint(const Standing &standing, Place place) {
    const Checkpoint &checkpoint = standing.checkpoint;
    if (place.position == checkpoint.position && checkpoint.last_ordinal != 0)
        return place.ordinal < checkpoint.last_ordinal;
    if (place.position != checkpoint.position || checkpoint.position == checkpoint.started_at ||
        place.ordinal == Place::whole)
        return place.position < checkpoint.position;
    // Only reading tells whether that ordinal was the transaction's last.
    return place.ordinal == 0 || has_rest_of_transaction(standing, place);
}

Place place_argument(const Arguments &arguments, int number) {
    if (!arguments.has(number) && arguments.has(number + 1))
        arguments.refuse(number + 1, "it comes without after_position",
                         "Give both, from the last row that you have read.");
    Place place = {};
    if (arguments.has(number))
        place.position = DatumGetInt64(arguments.get(number));
    if (arguments.has(number + 1))
        place.ordinal = DatumGetInt64(arguments.get(number + 1));
    if (place.position < 0 || place.ordinal < 0)
        arguments.refuse(number + (place.ordinal < 0), "it is negative",
                         "Give that of the last row that you have read.");
    return place;
}

} // namespace

TRICKLE_SQL_FUNCTION(trickle_acquire_lease) {
    table::require_writable("acquire_lease()");
    Arguments arguments(fcinfo);
    constexpr std::size_t max_holder_size = 1000;
    Group group = arguments.consumers_group();
    if (arguments.has(4))
        confirm_last_change(group, arguments.string(4));
    std::optional<int64> token = acquire_lease(group, arguments.new_name(2, max_holder_size), arguments.deadline(3));
    if (!token)
        PG_RETURN_NULL();
    PG_RETURN_INT64(*token);
}

TRICKLE_SQL_FUNCTION(trickle_release_lease) {
    table::require_writable("release_lease()");
    Arguments arguments(fcinfo);
    release_lease(arguments.consumers_group(), DatumGetInt64(arguments.get(2)));
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_read_stream) {
    PreventCommandDuringRecovery("read_stream()");
    Arguments arguments(fcinfo);
    Group group = arguments.consumers_group();
    int64 token = DatumGetInt64(arguments.get(2));
    int max_rows = DatumGetInt32(arguments.get(3)), rows = 0;
    if (max_rows < 1)
        arguments.refuse(3, "it is not positive", "Ask for at least one row.");
    Place place = place_argument(arguments, 4);
    InitMaterializedSRF(fcinfo, 0);
    auto take = [&](const Change &change) {
        pg::return_row(fcinfo, change.fields);
        return ++rows < max_rows;
    };

    for (bool is_first = true;; is_first = false) {
        Standing standing = share_for(readable_standing(group), token);
        if (place.position > standing.progress.head)
            ereport(ERROR, errcode(pg::invalid_position),
                    errmsg("after_position " INT64_FORMAT " is past the end of the stream", place.position),
                    errhint("Leave it out, to read from the group's checkpoint."));
        if (is_first && arguments.has(4) && is_before_checkpoint(standing, place))
            ereport(
                ERROR, errcode(pg::invalid_position),
                errmsg("cannot read from before the checkpoint of %s", group.description()),
                errdetail("It has acknowledged all through position " INT64_FORMAT ".", standing.checkpoint.position),
                errhint("Leave after_position out. To get changes again, call trickle.reset_group() with POSITION."));
        require_reached(standing, token, place.position);
        Delivered delivered = deliver(standing, place, true, Sink::of(take));
        if (note_delivery(standing, delivered).token < 0)
            raise_lease_lost(group, token, "Part of its share has gone to another holder.");
        place = delivered.place;
        if (delivered.is_full || delivered.stop || !is_first) {
            if (rows == 0)
                raise_if_stuck(standing, delivered);
            PG_RETURN_VOID();
        }
        await_relay();
    }
}

TRICKLE_SQL_FUNCTION(trickle_ack_stream) {
    table::require_writable("ack_stream()");
    Arguments arguments(fcinfo);
    int64 token = DatumGetInt64(arguments.get(2)), position = DatumGetInt64(arguments.get(3));
    Standing standing = lock_share(arguments.consumers_group(), token);
    require_reached(standing, token, position);
    acknowledge(standing, position);
    pg::wait_point("stream_acknowledged");
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_reject_change) {
    table::require_writable("reject_change()");
    Arguments arguments(fcinfo);
    reject_change(lock_share(arguments.consumers_group(), DatumGetInt64(arguments.get(2))), arguments.string(3),
                  arguments.string(4));
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_wait_for_stream) {
    PreventCommandDuringRecovery("wait_for_stream()");
    Arguments arguments(fcinfo);
    Group group = arguments.group();
    core::Microseconds deadline = pg::unix_time(arguments.deadline(2));
    auto take = [](const Change &) { return false; };
    MemoryContext scratch = pg::make_context("trickle wait");
    Place place = {};
    for (bool is_first = true;; is_first = false, MemoryContextReset(scratch)) {
        uint64 news = news_count();
        bool has_rows = pg::in_context(scratch, [&] {
            if (!is_first)
                await_relay();
            Standing standing = readable_standing(group);
            if (arguments.has(3))
                standing = share_for(standing, DatumGetInt64(arguments.get(3)));
            // A new snapshot may be at a position that has been passed.
            Delivered delivered =
                deliver(standing, standing.checkpoint.snapshot != 0 ? Place{} : place, true, Sink::of(take));
            place = delivered.place;
            if (delivered.rows == 0 && !is_first)
                raise_if_stuck(standing, delivered);
            return delivered.rows > 0;
        });
        if (has_rows || (!is_first && pg::now() >= deadline))
            PG_RETURN_BOOL(has_rows);
        if (!is_first)
            await_news(news, std::min(deadline, pg::now() + poll_period));
    }
}

} // namespace trickle::relay
