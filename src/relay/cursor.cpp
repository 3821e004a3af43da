#include "relay/cursor.hpp"

#include "feed/pending.hpp"
#include "pg/fence.hpp"
#include "pg/locks.hpp"
#include "relay/capture.hpp"
#include "relay/control.hpp"
#include "relay/hints.hpp"
#include "relay/lease.hpp"
#include "relay/retention.hpp"
#include "relay/snapshot.hpp"

namespace trickle::relay {

namespace {

/// For a cursor that goes back, which cleanup cannot see until it commits.
void hold_off_cleanup(Oid stream) {
    for (const feed::Subscription &subscription : feed::subscriptions_of(stream))
        pg::lock(pg::Lock::Feed, subscription.source, ShareLock);
}

int64 earliest_position(const Progress &progress) {
    hold_off_cleanup(progress.stream);
    for (int64 position : {progress.retained_after, progress.window_after})
        if (is_kept_after(progress.stream, frontier_after(progress.stream, position)))
            return position;
    return progress.head;
}

bool has_other_rows_ahead(const Standing &standing) {
    Oid stream = standing.group.stream;
    for (std::optional<Era> era = era_after(stream, standing.checkpoint.tolerated_through); era;
         era = era_after(stream, era->position))
        if (std::ranges::any_of(news_at(standing, era->position), &News::has_other_rows))
            return true;
    return false;
}

/// Its hold and its hint were true only of where it stood before.
void save_afresh_at(Standing &standing, int64 position) {
    store_hold(standing.group.id, standing.hold = {});
    store_hint(standing.group.id, {});
    standing.save_at(position);
}

void refuse_position(const Standing &standing, int64 position, const char *problem, int64 bound) {
    ereport(ERROR, errcode(pg::invalid_position),
            errmsg("cannot acknowledge position " INT64_FORMAT " for %s", position, standing.group.description()),
            errdetail("%s " INT64_FORMAT ".", problem, bound),
            errhint("Give the stream_position of the latest row that you have applied and that has is_last."));
}

} // namespace

void resolve_selection(const Stream &stream, Standing &standing) {
    Shape shape = present_shape(stream);
    run_with_path(GetUserId(), standing.group.search_path,
                  [&] { standing.selection = Selection::parse(standing.group.options, shape); });
    standing.selection.store(standing.group.id);
}

bool reload_selection(const Stream &stream, Standing &standing) {
    Shape shape = present_shape(stream);
    Selection old = standing.selection;
    if (ErrorData *error = pg::attempt([&] { resolve_selection(stream, standing); })) {
        standing.selection = old;
        ereport(WARNING, errcode(error->sqlerrcode),
                errmsg("the options of %s are out of date: %s", standing.group.description(), error->message),
                errdetail("It goes on with what they stood for."), errhint("Correct them with trickle.alter_group()."));
    }
    return standing.selection.tables_fingerprint(shape) != old.tables_fingerprint(shape) ||
           standing.selection.mapping_fingerprint(shape) != old.mapping_fingerprint(shape);
}

void start_group(const Stream &stream, Standing &standing, Start start) {
    Checkpoint &checkpoint = standing.checkpoint;
    // Nothing is delivered that a crash could take back.
    ForceSyncCommit();
    if (start == Start::Checkpoint) {
        if (standing.mismatch(true))
            standing.require_sound();
        if (const char *reason = standing.loss())
            raise_loss(standing.group, reason);
        return standing.save_at(checkpoint.position);
    }

    // The head before the snapshot, which then sees every transaction up to there.
    standing.progress = get_progress(stream.view);
    if (standing.progress.is_broken())
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("the capture of stream \"%s\" has yet to be mended", stream.name()),
                errdetail("%s", standing.progress.error ? standing.progress.error
                                                        : "The relay is waiting for the open writers of its tables."),
                errhint("Try again in a moment."));
    pg::lock(pg::Lock::Follower, checkpoint.group, ExclusiveLock);
    int64 position = start == Start::Earliest ? earliest_position(standing.progress) : standing.progress.head;
    checkpoint = {.group = checkpoint.group,
                  .generation = checkpoint.generation,
                  .tolerated_through = position,
                  .started_at = position};
    if (std::optional<core::Frontier> frontier = frontier_after(stream.view, position))
        feed::store_cursor(checkpoint.group, *frontier);
    if (start == Start::Snapshot) {
        StoredSnapshot snapshot = take_snapshot(stream, standing.selection);
        checkpoint.start_frontier = snapshot.frontier;
        checkpoint.start_mapping = standing.selection.mapping_fingerprint(snapshot.shape);
        checkpoint.snapshot = snapshot.id;
        checkpoint.snapshot_epoch = next_token(0);
        checkpoint.tolerated_through--;
    } else if (start == Start::Latest) {
        checkpoint.start_frontier = feed::present_frontier();
        checkpoint.start_mapping = standing.selection.mapping_fingerprint(present_shape(stream));
    }
    save_afresh_at(standing, position);
}

void reseed_group(const Stream &stream, Standing &standing, Start start, const char *reason) {
    start_group(stream, standing, start);
    if (start == Start::Checkpoint)
        return;
    standing.group.reseed_count++;
    standing.group.reseed_reason = reason;
    store_group(standing.group);
}

bool rewind_group(Standing &standing, int64 position) {
    Checkpoint &checkpoint = standing.checkpoint;
    Oid stream = standing.group.stream;
    pg::lock(pg::Lock::Follower, checkpoint.group, ExclusiveLock);
    hold_off_cleanup(stream);
    const Progress &progress = standing.progress = get_progress(stream);
    std::optional<core::Frontier> frontier = frontier_after(stream, position);
    if (position < std::max({checkpoint.started_at, progress.retained_after, progress.restarted_at}) || !frontier ||
        !is_kept_after(stream, frontier))
        return false;
    feed::store_cursor(checkpoint.group, *frontier);
    save_afresh_at(standing, position);
    return true;
}

void resume_group(const Stream &stream, Standing &standing, bool looks_ahead) {
    std::optional<Stop> stop = known_stop(standing);
    if (!stop && looks_ahead)
        stop = Judge(standing, false).first_stop_through(standing.progress.head);
    if (!stop)
        return;
    bool is_reloaded = reload_selection(stream, standing);
    if (standing.group.start == Start::Snapshot &&
        (is_reloaded || stop->lacks_rows || has_other_rows_ahead(standing))) {
        // The snapshot gets a position of which the consumer may have read a part.
        if (standing.progress.head <= stop->position)
            end_lease(standing.group);
        return reseed_group(stream, standing, Start::Snapshot, "rows changed in a way that the stream cannot tell");
    }
    standing.checkpoint.tolerated_through = standing.progress.head;
    standing.save_at(standing.checkpoint.position);
}

void acknowledge(Standing &standing, int64 position) {
    Checkpoint &checkpoint = standing.checkpoint;
    if (position == checkpoint.position && checkpoint.snapshot == 0)
        return;
    if (position < checkpoint.position)
        refuse_position(standing, position, "Its checkpoint is already at", checkpoint.position);
    if (position > standing.progress.head)
        refuse_position(standing, position, "The stream ends at", standing.progress.head);
    std::optional<Stop> stop = Judge(standing, true).first_stop_through(position);
    if (!stop)
        stop = known_failure(standing);
    if (stop && position > stop->limit())
        refuse_position(standing, position, "It has stopped at", stop->position);
    checkpoint.tolerated_through =
        std::max(checkpoint.tolerated_through, stop && stop->position == position ? position - 1 : position);
    checkpoint.snapshot = 0;
    standing.save_at(position);
}

} // namespace trickle::relay
