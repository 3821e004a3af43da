#include "feed/consumers/cap.hpp"

#include "feed/buffers/buffer.hpp"
#include "feed/consumers/cleanup.hpp"
#include "feed/consumers/consumer.hpp"
#include "feed/buffers/reader.hpp"
#include "pg/fence.hpp"
#include "pg/session/roles.hpp"

namespace trickle::feed {

int64 cap_of(Oid role, int server_cap) {
    return int64{1024} * pg::login_integer(role, "trickle.max_retention", GUC_UNIT_KB, server_cap);
}

namespace {

/// A reader that is at work may hold back this many times the cap, or its largest transaction if that is more.
constexpr int64 readers_grace = 4;

struct Hold {
    Subscription subscription;
    Consumer consumer;
    Oid owner;
    /// At first the size of the buffer, which is cheap to tell and never less.
    int64 bytes;
    /// Of the transactions that it has yet to read.
    TimestampTz first_commit = DT_NOEND;
    TimestampTz last_read_at = 0;
    int64 largest_transaction = 0;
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

/// Its largest transaction does not count: nobody can begin to read one before all of it is there.
void measure(Hold &hold) {
    struct Written {
        core::Xid xid;
        int64 bytes;
        TimestampTz at;
    };
    Written present = {};
    // A large one can have batches in several segments.
    pg::Vector<Written> large;
    int64 largest = 0;
    auto end_present = [&] {
        Written *known = std::ranges::find(large, present.xid, &Written::xid);
        if (known != large.end())
            *known = {present.xid, known->bytes + present.bytes, std::max(known->at, present.at)};
        else if (present.bytes > static_cast<int64>(max_run_bytes))
            large.push_back(present);
        else if (present.xid != 0)
            hold.first_commit = std::min(hold.first_commit, present.at);
        largest = std::max(largest, present.bytes);
    };

    hold.bytes = 0;
    std::optional<core::Frontier> cursor = live_cursor(hold.subscription);
    auto reading_of = methods_of(hold.consumer.kind).reading_of;
    Reading reading = reading_of ? reading_of(hold.consumer) : Reading{};
    hold.last_read_at = reading.last_at;
    if (cursor && reading.acknowledged && place_in(hold.subscription, *reading.acknowledged).includes(*cursor))
        cursor = place_in(hold.subscription, *reading.acknowledged);
    if (std::optional<Source> source = cursor ? find_source(hold.subscription.source) : std::nullopt)
        each_batch(*source, *cursor, latest_frontier(), [&](const SegmentScan &scan) {
            if (scan.is_empty())
                return true;
            if (scan.xid() != present.xid) {
                end_present();
                present = {scan.xid()};
            }
            int64 bytes = scan.size() + batch_overhead;
            present = {present.xid, present.bytes + bytes, std::max(present.at, scan.written_at())};
            hold.bytes += bytes;
            return true;
        });
    end_present();
    for (const Written &each : large) {
        hold.first_commit = std::min(hold.first_commit, each.at);
        largest = std::max(largest, each.bytes);
    }
    hold.bytes -= largest;
    hold.largest_transaction = largest;
}

bool has_just_begun(const Hold &hold) {
    return hold.first_commit > GetCurrentTimestamp() - time_to_begin;
}

bool is_at_work(const Hold &hold) {
    return hold.last_read_at > std::max(hold.first_commit, GetCurrentTimestamp() - USECS_PER_MINUTE);
}

} // namespace

Excess subscriptions_over_cap(std::span<const Source> sources, int server_cap) {
    pg::Vector<Hold> holds;
    pg::Vector<Oid> owners;
    for (const Source &source : sources) {
        int64 size = 0;
        for (Oid segment : source.segments)
            size += pg::table_size(segment);
        for (const Subscription &subscription : holds_on(source.relation))
            if (std::optional<Consumer> consumer = find_consumer(subscription.consumer);
                consumer && OidIsValid(consumer->role()))
                owners.intern(holds.push_back({subscription, *consumer, consumer->role(), size}).owner);
    }

    Excess over;
    for (Oid owner : owners) {
        pg::Vector<Hold> own;
        for (const Hold &hold : holds)
            if (hold.owner == owner)
                own.push_back(hold);
        int64 cap = cap_of(owner, server_cap);
        if (held_back(own.span()) <= cap)
            continue;
        std::ranges::for_each(own, measure);
        std::ranges::sort(own, std::greater(), &Hold::bytes);
        // What a stream's readers lose cannot be computed again.
        int64 total = held_back(own.span());
        own.keep_if([&](const Hold &hold) {
            bool has_room = total <= readers_grace * std::max(cap, hold.largest_transaction);
            bool is_spared =
                hold.subscription.ordered_since && (has_just_begun(hold) || (has_room && is_at_work(hold)));
            over.has_spared |= total > cap && is_spared && has_just_begun(hold);
            return !is_spared;
        });
        for (std::span<const Hold> rest = own.span(); !rest.empty() && held_back(rest) > cap; rest = rest.subspan(1))
            over.subscriptions.push_back(rest[0].subscription);
    }
    return over;
}

bool cut_off(Oid source, std::span<const Subscription> over_cap) {
    pg::Vector<ConsumerId> consumers;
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
        if (std::optional<Consumer> consumer = find_consumer(subscription.consumer);
            consumer && consumer->kind != ConsumerKind::ResumeWindow && subscription.source == source &&
            !live_cursor(subscription))
            ereport(WARNING, errcode(pg::history_lost),
                    errmsg("%s has fallen too far behind table %s, and has to be reseeded", consumer->description(),
                           pg::qualified_name(source)),
                    errhint("Have it catch up more often, or raise trickle.max_retention for its owner."));
    return true;
}

} // namespace trickle::feed
