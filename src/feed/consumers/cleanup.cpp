#include "feed/consumers/cleanup.hpp"

#include "feed/buffers/buffer.hpp"
#include "feed/consumers/consumer.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "feed/buffers/writers.hpp"
#include "feed/consumers/route.hpp"
#include "feed/consumers/janitor.hpp"

namespace trickle::feed {

namespace {

std::optional<core::Frontier> find_place(const Subscription &subscription) {
    std::optional<core::Frontier> cursor = find_cursor(subscription.consumer);
    return cursor ? std::optional(place_in(subscription, *cursor)) : std::nullopt;
}

/// How far the buffer can be cleaned without these subscribers. Empty if that is not past `cleaned`.
std::optional<core::Frontier> slowest_cursor(Oid source, const core::Frontier &cleaned,
                                             std::span<const ConsumerId> ignored) {
    core::Memory &memory = pg::arena();
    std::optional<core::Frontier> slowest;
    for (const Subscription &subscription : holds_on(source)) {
        std::optional<core::Frontier> cursor = find_place(subscription);
        // One that has to reseed anyway holds nothing back.
        if (cursor && cursor->includes(cleaned) && std::ranges::count(ignored, subscription.consumer) == 0)
            slowest = slowest ? pg::call_core([&] { return core::meet(*slowest, *cursor, memory); }) : cursor;
    }
    if (!slowest)
        slowest = latest_frontier();
    return slowest->includes(cleaned) && !cleaned.includes(*slowest) ? slowest : std::nullopt;
}

/// Returns whether there were any.
bool remove_read_batches(Oid relation) {
    std::optional<Source> source = find_source(relation);
    std::optional<core::Frontier> cleaned = find_cleaned_through(relation);
    if (!source || !cleaned || is_quiet_since(relation, *cleaned))
        return false;
    std::optional<core::Frontier> slowest = slowest_cursor(relation, *cleaned, {});
    if (!slowest)
        return false;
    pg::wait_point("cleanup");

    bool removed = false;
    each_batch(*source, *cleaned, *slowest, [&](SegmentScan &scan) {
        scan.remove();
        return removed = true;
    });
    // After a restart, that is what lets the janitor pass over an idle source.
    removed |= is_quiet_since(relation, *slowest);
    if (removed)
        store_cleaned_through(relation, *slowest);
    return removed;
}

} // namespace

bool reaches(Oid source, const core::Frontier &from) {
    std::optional<core::Frontier> cleaned = find_cleaned_through(source);
    return cleaned && from.includes(*cleaned);
}

core::Frontier place_in(const Subscription &subscription, const core::Frontier &cursor) {
    const std::optional<core::Frontier> &since = subscription.ordered_since;
    return since && !cursor.includes(*since) ? *since : skip_unconcerned(subscription, cursor);
}

std::optional<core::Frontier> live_cursor(const Subscription &subscription) {
    // The mark first: it passes a cursor's old place once the cursor has moved on.
    std::optional<core::Frontier> cleaned = find_cleaned_through(subscription.source),
                                  cursor = find_place(subscription);
    return cursor && cleaned && cursor->includes(*cleaned) ? cursor : std::nullopt;
}

bool precedes_capture(const Subscription &subscription) {
    std::optional<core::Frontier> cursor = find_place(subscription);
    return cursor && has_restarted_after(subscription.source, *cursor);
}

void clean_up(Oid relation) {
    // New subscribers wait for this lock, which is worth it only if something is about to vanish.
    if (pg::try_lock(pg::Lock::Feed, relation, ExclusiveLock) && !remove_read_batches(relation))
        pg::unlock(pg::Lock::Feed, relation, ExclusiveLock);
}

void let_go(Oid source, int64 bytes) {
    constexpr int64 much = 1024 * 1024;
    if (worker::Task task(janitor); !task.status().is_served)
        clean_up(source);
    else if (bytes >= much)
        task.summon_at_commit();
}

std::optional<core::Frontier> read_by_all(Oid source) {
    std::optional<core::Frontier> cleaned = find_cleaned_through(source);
    return cleaned && !is_quiet_since(source, *cleaned) ? slowest_cursor(source, *cleaned, {}).value_or(*cleaned)
                                                        : cleaned;
}

/// Only the mark moves. The batches behind it go with their segment, which is far cheaper than one by one.
void abandon(Oid source, std::span<const ConsumerId> consumers) {
    pg::lock(pg::Lock::Feed, source, ExclusiveLock);
    std::optional<core::Frontier> cleaned = find_cleaned_through(source);
    if (std::optional<core::Frontier> slowest = cleaned ? slowest_cursor(source, *cleaned, consumers) : std::nullopt) {
        store_cleaned_through(source, *slowest);
        for (Oid segment : find_source(source).value_or(Source{}).segments)
            remove_shared_batches(source, segment, *slowest);
    }
}

} // namespace trickle::feed
