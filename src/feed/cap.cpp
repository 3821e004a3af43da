#include "feed/cap.hpp"

#include "feed/buffer.hpp"
#include "feed/cleanup.hpp"
#include "feed/followers.hpp"
#include "feed/reader.hpp"
#include "pg/fence.hpp"
#include "pg/roles.hpp"

namespace trickle::feed {

int64 cap_of(Oid role, int server_cap) {
    return int64{1024} * pg::login_integer(role, "trickle.max_retention", GUC_UNIT_KB, server_cap);
}

namespace {

/// Empty if it is gone.
std::optional<Follower> describe(Consumer consumer) {
    if (consumer < FirstNormalObjectId || !pg::exists(consumer))
        return find_follower(consumer);
    return Follower{consumer, consumer, pg::owner_of(consumer), pg::qualified_name(consumer)};
}

struct Hold {
    Subscription subscription;
    Oid owner;
    /// At first the size of the buffer, which is cheap to tell and never less.
    int64 bytes;
};

/// Consumers of one source share its batches, so only the one that is furthest behind counts.
int64 held_back(std::span<const Hold> largest_first) {
    pg::Vector<Oid> counted;
    int64 total = 0;
    for (const Hold &hold : largest_first)
        if (!counted.contains(hold.subscription.source)) {
            counted.push_back(hold.subscription.source);
            total += hold.bytes;
        }
    return total;
}

int64 backlog_bytes(const Subscription &subscription) {
    std::optional<core::Frontier> cursor = live_cursor(subscription);
    std::optional<Backlog> backlog =
        cursor ? measure_backlog(subscription.source, *cursor, latest_frontier()) : std::nullopt;
    return backlog ? backlog->stored_bytes() : 0;
}

} // namespace

pg::Vector<Subscription> subscriptions_over_cap(std::span<const Source> sources, int server_cap) {
    pg::Vector<Hold> holds;
    pg::Vector<Oid> owners;
    for (const Source &source : sources) {
        int64 size = 0;
        for (Oid segment : source.segments)
            size += pg::table_size(segment);
        for (const Subscription &subscription : holds_on(source.relation))
            if (std::optional<Follower> consumer = describe(subscription.consumer))
                owners.intern(holds.push_back({subscription, consumer->owner, size}).owner);
    }

    pg::Vector<Subscription> over;
    for (Oid owner : owners) {
        pg::Vector<Hold> own;
        for (const Hold &hold : holds)
            if (hold.owner == owner)
                own.push_back(hold);
        int64 cap = cap_of(owner, server_cap);
        if (held_back(own.span()) <= cap)
            continue;
        for (Hold &hold : own)
            hold.bytes = backlog_bytes(hold.subscription);
        std::ranges::sort(own, std::greater(), &Hold::bytes);
        for (std::span<const Hold> rest = own.span(); !rest.empty() && held_back(rest) > cap; rest = rest.subspan(1))
            over.push_back(rest[0].subscription);
    }
    return over;
}

bool cut_off(Oid source, std::span<const Subscription> over_cap) {
    pg::Vector<Consumer> consumers;
    for (const Subscription &subscription : over_cap)
        if (subscription.source == source)
            consumers.push_back(subscription.consumer);
    // With no consumer left that could read them, batches would pile up for nobody.
    pg::Vector<Subscription> all = holds_on(source);
    auto is_live = [&](const Subscription &each) { return live_cursor(each).has_value(); };
    std::optional<core::Frontier> cleaned = find_cleaned_through(source);
    bool is_for_nobody = cleaned && std::ranges::none_of(all, is_live) &&
                         measure_backlog(source, *cleaned, latest_frontier(), 1).value_or(Backlog{}).batches > 0;
    if (consumers.empty() && !is_for_nobody)
        return false;
    abandon(source, consumers.span());
    for (const Subscription &subscription : over_cap)
        if (const char *name = describe(subscription.consumer).value_or(Follower{}).description;
            name && subscription.source == source && !live_cursor(subscription))
            ereport(WARNING, errcode(pg::history_lost),
                    errmsg("%s has fallen too far behind table %s, and has to be reseeded", name,
                           pg::qualified_name(source)),
                    errhint("Have it catch up more often, or raise trickle.max_retention for its owner."));
    return true;
}

} // namespace trickle::feed
