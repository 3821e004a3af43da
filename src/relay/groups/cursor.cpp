#include "relay/groups/cursor.hpp"

#include "feed/capture/pending.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "relay/streams/capture.hpp"
#include "relay/control.hpp"
#include "relay/groups/checkpoint.hpp"
#include "relay/groups/lease.hpp"
#include "relay/log/retention.hpp"
#include "relay/delivery/snapshot.hpp"
#include "relay/groups/backlog.hpp"
#include "relay/streams/columns.hpp"
#include "relay/insertions/dead_letters.hpp"
#include "relay/insertions/insertions.hpp"
#include "relay/delivery/delivery.hpp"

namespace trickle::relay {

namespace {

/// For a cursor that goes back, which cleanup cannot see until it commits.
void hold_off_cleanup(Oid stream) {
    for (const feed::Subscription &subscription : feed::subscriptions_of(stream))
        pg::lock(pg::Lock::Feed, subscription.source, ShareLock);
}

/// The first of these after which all is kept, or else the head.
int64 earliest_position(const Progress &progress, std::initializer_list<int64> candidates) {
    hold_off_cleanup(progress.stream);
    for (int64 position : candidates)
        if (position >= progress.retained_after &&
            is_kept_after(progress.stream, frontier_after(progress.stream, position)))
            return position;
    return progress.head;
}

void require_mended(const Stream &stream, Standing &standing) {
    standing.progress = get_progress(stream.view);
    if (standing.progress.is_broken())
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("the capture of stream \"%s\" has yet to be mended", stream.name()),
                errdetail("%s", standing.progress.error ? standing.progress.error
                                                        : "The relay is waiting for the open writers of its tables."),
                errhint("Try again in a moment."));
}

bool has_other_rows_ahead(const Standing &standing) {
    Oid stream = standing.group.stream;
    for (std::optional<SchemaVersion> version = schema_version_after(stream, standing.checkpoint.tolerated_through);
         version; version = schema_version_after(stream, version->position))
        if (std::ranges::any_of(news_at(standing, version->position),
                                [](const News &news) { return news.has_other_rows && !OidIsValid(news.backfilled); }))
            return true;
    return false;
}

/// Its hold and its hints were true only of where it stood before.
void save_afresh_at(Standing &standing, int64 position) {
    store_hold(standing.group.id, standing.hold = {.backfilled_through = standing.hold.backfilled_through,
                                                   .last_piece = standing.hold.last_piece});
    standing.forget_hints(false);
    standing.save_at(position);
}

/// The same for all its partitions, even those that were further on.
void move_to(Standing &standing, int64 position) {
    lay_out_partitions(standing.group);
    standing.partitions = partitions_of(standing.group.id);
    save_afresh_at(standing, position);
}

/// Lets it past every gap, from its checkpoint or as near to that as is kept.
void go_on_after_loss(const Stream &stream, Standing &standing) {
    Checkpoint &checkpoint = standing.checkpoint;
    const Progress &progress = standing.progress;
    int64 own = standing.position();
    int64 position = earliest_position(
        progress, {own, std::max(own, progress.retained_after), std::max(own, progress.window_after)});
    if (std::optional<core::Frontier> frontier = frontier_after(stream.view, position))
        feed::store_cursor(checkpoint.group, *frontier);
    replay_anew(standing);
    checkpoint.snapshot = checkpoint.later_snapshot = 0;
    checkpoint.tolerated_through = progress.head;
    save_afresh_at(standing, position);
    if (standing.group.start == Start::Snapshot)
        queue_snapshot(stream, standing);
}

void refuse_position(const Standing &standing, int64 position, const char *problem, int64 bound) {
    ereport(ERROR, errcode(pg::invalid_position),
            errmsg("cannot acknowledge position " INT64_FORMAT " for %s", position, standing.group.description()),
            errdetail("%s " INT64_FORMAT ".", problem, bound),
            errhint("Give the stream_position of the latest row that you have applied and that has is_last."));
}

} // namespace

void resolve_selection(const Stream &stream, Standing &standing, bool has_new_partitions) {
    Shape shape = present_shape(stream);
    Selection old = standing.selection;
    run_with_path(GetUserId(), standing.group.search_path,
                  [&] { standing.selection = Selection::parse(standing.group.options, shape); });
    if (!standing.partitions.empty() && !has_new_partitions)
        standing.selection.partition_like(old);
    standing.selection.store(standing.group.id);
    have_capture_widened(stream);
}

bool reload_selection(const Stream &stream, Standing &standing, bool keeps_old) {
    Shape shape = present_shape(stream);
    Selection old = standing.selection;
    if (ErrorData *error = pg::attempt([&] { resolve_selection(stream, standing); })) {
        standing.selection = old;
        ereport(WARNING, errcode(error->sqlerrcode),
                errmsg("the options of %s are out of date: %s", standing.group.description(), error->message),
                errdetail("It goes on with what they stood for."), errhint("Correct them with trickle.alter_group()."));
    }
    if (keeps_old) {
        standing.selection.add(old);
        standing.selection.store(standing.group.id);
    }
    return standing.selection.tables_fingerprint(shape) != old.tables_fingerprint(shape) ||
           standing.selection.mapping_fingerprint(shape) != old.mapping_fingerprint(shape);
}

void start_group(const Stream &stream, Standing &standing, Start start, std::span<const Oid> left_out) {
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
    require_mended(stream, standing);
    pg::lock(pg::Lock::Cursor, checkpoint.group, ExclusiveLock);
    const Progress &progress = standing.progress;
    if (start == Start::Resume && checkpoint.store_generation != 0 && checkpoint.position <= progress.head)
        return go_on_after_loss(stream, standing);
    // With no place in this stream, all that is kept is new to it.
    if (start == Start::Resume)
        start = standing.group.start == Start::Snapshot ? Start::Snapshot : Start::Earliest;
    int64 position = start == Start::Earliest
                         ? earliest_position(progress, {std::max(progress.retained_after, progress.restarted_at),
                                                        progress.window_after})
                         : progress.head;
    remove_insertions(standing.group);
    replay_anew(standing);
    checkpoint = {.group = checkpoint.group,
                  .store_generation = checkpoint.store_generation,
                  .tolerated_through = position,
                  .started_at = position};
    if (std::optional<core::Frontier> frontier = frontier_after(stream.view, position))
        feed::store_cursor(checkpoint.group, *frontier);
    if (start == Start::Snapshot) {
        StoredSnapshot snapshot = take_snapshot(stream, standing.selection.without(left_out));
        checkpoint.start_frontier = snapshot.frontier;
        checkpoint.start_mapping =
            standing.selection.mapping_fingerprint(left_out.empty() ? snapshot.shape : present_shape(stream));
        checkpoint.snapshot = snapshot.id;
        checkpoint.snapshot_epoch = pg::next_token(0);
        checkpoint.tolerated_through--;
    } else if (start == Start::Latest) {
        checkpoint.start_frontier = feed::present_frontier();
        checkpoint.start_mapping = standing.selection.mapping_fingerprint(present_shape(stream));
    }
    move_to(standing, position);
}

void count_reseed(Group &group, const char *reason) {
    group.reseed_count++;
    group.reseed_reason = reason;
    store_group(group);
}

void reseed_group(const Stream &stream, Standing &standing, Start start, const char *reason,
                  std::span<const Oid> left_out) {
    start_group(stream, standing, start, left_out);
    if (start != Start::Checkpoint)
        count_reseed(standing.group, reason);
}

void queue_snapshot(const Stream &stream, Standing &standing, std::span<const Oid> left_out,
                    std::span<const Oid> in_pieces) {
    Checkpoint &checkpoint = standing.checkpoint;
    ForceSyncCommit();
    require_mended(stream, standing);
    // Until this commits, the relay finds nothing at the snapshot's position, and would skip the group past it.
    pg::lock(pg::Lock::Cursor, checkpoint.group, ExclusiveLock);
    pg::Vector<Selection> selections = {standing.selection.without(left_out)};
    for (Oid table : in_pieces)
        selections.push_back(standing.selection.only(table));
    PlacedSnapshots snapshot = take_placed_snapshots(stream, selections.span());
    for (int i = 1; Oid table : in_pieces)
        ask_for_insertion(standing.group, table, snapshot.ids[i++]);
    standing.progress = get_progress(stream.view);
    bool replaces_first =
        checkpoint.snapshot != 0 && !has_changes_between(standing, checkpoint.position, snapshot.position);
    // Its reader may be in the middle of a snapshot that goes.
    if (replaces_first ||
        (checkpoint.later_snapshot != 0 && standing.hint().delivered >= checkpoint.later_snapshot_position))
        end_leases(standing.group);
    checkpoint.snapshot = replaces_first ? 0 : checkpoint.snapshot;
    checkpoint.later_snapshot = snapshot.ids[0];
    checkpoint.later_snapshot_position = snapshot.position;
    checkpoint.later_snapshot_epoch =
        pg::next_token(std::max(checkpoint.snapshot_epoch, checkpoint.later_snapshot_epoch));
    standing.save_at(checkpoint.position);
}

bool rewind_group(Standing &standing, int64 position, bool may_precede_start) {
    Checkpoint &checkpoint = standing.checkpoint;
    Oid stream = standing.group.stream;
    pg::lock(pg::Lock::Cursor, checkpoint.group, ExclusiveLock);
    hold_off_cleanup(stream);
    const Progress &progress = standing.progress = get_progress(stream);
    std::optional<core::Frontier> frontier = frontier_after(stream, position);
    if (position <
            std::max({may_precede_start ? 0 : checkpoint.started_at, progress.retained_after, progress.restarted_at}) ||
        !frontier || !is_kept_after(stream, frontier))
        return false;
    feed::store_cursor(checkpoint.group, *frontier);
    replay_anew(standing);
    if (position < checkpoint.started_at) {
        checkpoint.started_at = position;
        checkpoint.start_frontier.reset();
    }
    move_to(standing, position);
    return true;
}

void repartition(Standing &standing) {
    int64 furthest = 0;
    for (const Partition &partition : standing.partitions)
        furthest = std::max(furthest, partition.position);
    if (furthest > cursor_of(standing).passed()) {
        if (peek_next(standing).empty_through() < furthest)
            ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                    errmsg("cannot change the partitions of %s while some are ahead of others",
                           standing.group.description()),
                    errdetail("Changes that have been acknowledged would come again."),
                    errhint("Try again when it has caught up."));
        acknowledge(standing, furthest);
    }
    pg::lock(pg::Lock::Cursor, standing.group.id, ExclusiveLock);
    end_leases(standing.group);
    standing.checkpoint.tolerated_through =
        std::max(standing.checkpoint.tolerated_through, standing.hold.skipped_through);
    move_to(standing, standing.position());
}

void resume_group(const Stream &stream, Standing &standing, bool looks_ahead) {
    std::optional<Stop> stop = known_stop(standing);
    if (!stop && looks_ahead)
        stop = Judge(standing, false).first_stop_through(standing.progress.head);
    if (!stop)
        return;
    // Its backlog may have changes to what the names stood for.
    bool is_reloaded =
        reload_selection(stream, standing, has_changes_between(standing, standing.position(), stop->position));
    if (standing.group.start == Start::Snapshot &&
        (is_reloaded || stop->lacks_rows || has_other_rows_ahead(standing))) {
        queue_snapshot(stream, standing);
        count_reseed(standing.group, "rows changed in a way that the stream cannot tell");
        // A change after the snapshot has to stop it again.
        standing.progress.head = standing.checkpoint.later_snapshot_position;
    }
    standing.checkpoint.tolerated_through = std::min(standing.progress.head, standing.gap() - 1);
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
    if (position >= standing.gap())
        refuse_position(standing, position, "Changes were lost at", standing.gap());
    std::optional<Stop> stop = Judge(standing, true).first_stop_through(position);
    if (!stop)
        stop = known_failure(standing);
    if (stop && position > stop->limit())
        refuse_position(standing, position, "It has stopped at", stop->position);
    checkpoint.tolerated_through =
        std::max(checkpoint.tolerated_through, stop && stop->position == position ? position - 1 : position);
    int64 ended = position == checkpoint.position                  ? checkpoint.snapshot
                  : position == checkpoint.later_snapshot_position ? checkpoint.later_snapshot
                                                                   : 0;
    std::optional<StoredSnapshot> snapshot = ended != 0 ? find_snapshot(standing.group.stream, ended) : std::nullopt;
    checkpoint.snapshot = 0;
    if (position >= checkpoint.later_snapshot_position)
        checkpoint.later_snapshot = 0;
    // Its rows stand between two markers.
    standing.save_at(position, snapshot ? snapshot->rows + 2 : 0);
}

} // namespace trickle::relay
