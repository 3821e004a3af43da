#include "relay/log/retention.hpp"

#include "feed/consumers/cap.hpp"
#include "feed/consumers/cleanup.hpp"
#include "feed/consumers/consumer.hpp"
#include "feed/consumers/subscribe.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/roles.hpp"
#include "relay/delivery/delivery.hpp"
#include "relay/delivery/snapshot.hpp"
#include "relay/groups/checkpoint.hpp"
#include "relay/insertions/dead_letters.hpp"
#include "relay/insertions/insertions.hpp"

namespace trickle::relay {

namespace {

/// Returns whether the cursor moved.
bool move_cursor(feed::ConsumerId consumer, const core::Frontier &to) {
    std::optional<core::Frontier> cursor = feed::find_cursor(consumer);
    if (cursor && cursor->includes(to))
        return false;
    feed::store_cursor(consumer, to);
    return true;
}

/// The window gives way at half its owner's cap, so that it is not what gets a group cut off.
int64 start_of_window(const Stream &stream, const Progress &progress, int server_cap) {
    TimestampTz oldest = DatumGetTimestampTz(
        DirectFunctionCall2(timestamptz_mi_interval, TimestampTzGetDatum(GetCurrentTimestamp()), stream.resume_window));
    int64 room = feed::cap_of(pg::owner_of(stream.view), server_cap) / 2, position = progress.window_after;
    auto pass_envelope = [&] {
        std::optional<Envelope> next = find_envelope(stream.view, position + 1);
        if (!next || (next->ordered_at > oldest && progress.bytes - next->bytes_before <= room &&
                      is_kept_after(stream.view, next->frontier)))
            return false;
        position = next->last;
        return true;
    };
    MemoryContext scratch = pg::make_context("trickle envelope");
    while (pg::in_context(scratch, pass_envelope))
        MemoryContextReset(scratch);
    MemoryContextDelete(scratch);
    return position;
}

/// A consumer acknowledges only what it gets, so a group whose tables are quiet would hold back all the others.
void skip_unwanted(Standing &standing) {
    // Where each group was when there was last something next for it, which may take long to find again.
    static std::pair<int64, int64> found_at[FirstNormalObjectId];
    auto place = [&] {
        int64 sum = standing.position();
        for (const Partition &partition : standing.partitions)
            sum += partition.position + partition.seat;
        return std::pair(standing.checkpoint.store_generation, sum);
    };
    if (standing.position() == standing.progress.head || found_at[standing.group.id] == place() || standing.mismatch())
        return;
    pg::Vector<int> seats;
    for (const Partition &partition : standing.partitions)
        seats.intern(partition.seat);
    Hold hold = get_hold(standing.group.id, nullptr);
    while (hold.partition_skips.size() < standing.partitions.size())
        hold.partition_skips.push_back(0);
    bool has_moved = false, has_rows = true;
    for (int seat : seats.empty() ? pg::Vector<int>{0} : seats) {
        Standing share = standing.at_seat(seat);
        Delivered next;
        bool has_looked = share.checkpoint.snapshot == 0 && !pg::peek([&] { next = peek_next(share); });
        has_rows &= has_looked && next.rows > 0;
        if (!has_looked || next.empty_through() <= share.position())
            continue;
        has_moved = true;
        hold.skipped_through = share.seat ? hold.skipped_through : next.empty_through();
        for (const Partition &partition : share.partitions)
            if (share.has(partition))
                hold.partition_skips[partition.number] =
                    std::max(hold.partition_skips[partition.number], next.empty_through());
    }
    if (has_moved) {
        store_hold(standing.group.id, hold);
        standing = Standing::find(standing.group.id).value_or(standing);
    } else if (has_rows) {
        found_at[standing.group.id] = place();
    }
}

/// Returns whether it holds back less now.
bool follow_group(Standing &standing) {
    const Group &group = standing.group;
    // One that has come to a gap keeps what follows that, for when it is reset.
    if (!standing.is_cut_off()) {
        ask_for_backfills(standing);
        skip_unwanted(standing);
        forget_replayed(standing);
        std::optional<core::Frontier> frontier = frontier_after(group.stream, standing.position());
        if (frontier && is_kept_after(group.stream, frontier))
            return move_cursor(group.id, *frontier);
        Hold hold = get_hold(group.id, nullptr);
        hold.is_cut_off = true;
        store_hold(group.id, hold);
    }
    return feed::find_cursor(group.id) && (feed::remove_cursor(group.id), true);
}

/// Empty for a group that is gone, or that came from a dump.
std::optional<Standing> find_started(feed::ConsumerId group) {
    std::optional<Standing> standing = Standing::find(group);
    return standing && standing->checkpoint.store_generation != 0 ? standing : std::nullopt;
}

void clean_up_feed(Oid stream) {
    for (const feed::Subscription &subscription : feed::subscriptions_of(stream))
        feed::clean_up(subscription.source);
}

/// A table that has left the stream is subscribed to for as long as changes to it are kept.
void end_old_subscriptions(Oid stream, int64 retained_after) {
    pg::Vector<Oid> wanted;
    for (std::optional<SchemaVersion> version = schema_version_at(stream, retained_after); version;
         version = schema_version_after(stream, version->position))
        wanted.append(version->shape.leaves(version->round_end > retained_after));
    core::Frontier ordered = feed::find_cursor(stream).value_or(core::Frontier{});
    for (const feed::Subscription &subscription : feed::subscriptions_of(stream))
        if (subscription.ordered_since && !ordered.sees(subscription.ordered_since->own_xid))
            wanted.push_back(subscription.source);
    std::ranges::sort(wanted);
    feed::end_subscriptions(stream, wanted.span());
}

} // namespace

bool is_kept_after(Oid stream, const std::optional<core::Frontier> &frontier) {
    return frontier && std::ranges::all_of(feed::subscriptions_of(stream), [&](const feed::Subscription &each) {
               return feed::reaches(each.source, feed::place_in(each, *frontier));
           });
}

feed::Reading reading_of(const feed::Consumer &group) {
    std::optional<Standing> standing = find_started(group.id);
    if (!standing)
        return {};
    return {standing->hint().read_at, frontier_after(standing->group.stream, standing->position())};
}

void follow_groups(const Stream &stream) {
    bool has_moved = false;
    for (const Group &group : groups_of(stream.view))
        if (std::optional<Standing> standing =
                pg::try_lock(pg::Lock::Cursor, group.id, ExclusiveLock) ? find_started(group.id) : std::nullopt)
            has_moved |= follow_group(*standing);
    if (has_moved)
        clean_up_feed(stream.view);
}

void trim_stream(const Stream &stream, int server_cap) {
    Progress progress = get_progress(stream.view);
    int64 window_after = start_of_window(stream, progress, server_cap), needed_after = window_after;
    pg::Vector<Group> groups = groups_of(stream.view);
    pg::Vector<Standing> standings;
    for (const Group &group : groups)
        if (std::optional<Standing> standing = find_started(group.id); standing && !standing->is_cut_off()) {
            needed_after = std::min(needed_after, standing->position());
            standings.push_back(*standing);
        }

    if (window_after != progress.window_after || needed_after > progress.retained_after) {
        progress.retained_since =
            std::max(progress.retained_since,
                     remove_envelopes(stream.view, progress.retained_after, needed_after).value_or(DT_NOBEGIN));
        progress.window_after = window_after;
        progress.retained_after = std::max(progress.retained_after, needed_after);
        store_progress(progress);
        // A marker is told by comparing its shape with the one before.
        remove_schema_versions_before(
            stream.view,
            schema_version_at(stream.view, schema_version_at(stream.view, progress.retained_after).position - 1)
                .position);
        if (std::optional<core::Frontier> gone = frontier_after(stream.view, progress.retained_after))
            for (const Group &group : groups)
                forget_own_writes(group.id, *gone);
    }
    remove_snapshots_if(stream.view, [&](const StoredSnapshot &stored) {
        return std::ranges::none_of(standings, [&](const Standing &each) {
            return stored.id == each.checkpoint.snapshot || stored.id == each.checkpoint.later_snapshot ||
                   (OidIsValid(stored.group) ? stored.group == each.group.id && stored.position() > each.position()
                                             : is_backfilling_from(each.group, stored.id));
        });
    });
    end_old_subscriptions(stream.view, progress.retained_after);
    if (std::optional<core::Frontier> window = frontier_after(stream.view, window_after);
        window && move_cursor(stream.window_consumer, *window))
        clean_up_feed(stream.view);
}

} // namespace trickle::relay
