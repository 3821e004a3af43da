// Whatever derives state from committed changes is a consumer: it has a row here, an owner whose cap it counts against,
// a position, and a count of its reseeds. Each kind keeps the rest in tables of its own, under the same number.
//
// A consumer either has subscriptions of its own, or has a leader and reads what that one publishes.
#pragma once

#include "feed/source.hpp"

namespace trickle::feed {

/// Live stays the last, since the arrays that this indexes are checked against it.
enum class ConsumerKind { StreamTable, OutputDelta, Stream, ResumeWindow, Group, Transformation, Sync, Live };
inline constexpr const char *consumer_kinds[] = {"STREAM_TABLE", "OUTPUT_DELTA",   "STREAM", "RESUME_WINDOW",
                                                 "GROUP",        "TRANSFORMATION", "SYNC",   "LIVE"};
static_assert(std::size(consumer_kinds) == static_cast<std::size_t>(ConsumerKind::Live) + 1);

/// A row of trickle_store.consumer, which explains the fields. It is written under its kind's own lock.
struct Consumer {
    ConsumerId id;
    ConsumerKind kind;
    ConsumerId leader = InvalidOid;
    const char *name = nullptr;
    Oid owner = InvalidOid;
    int64 reseed_count = 0;
    const char *reseed_reason = nullptr;

    /// Invalid if that is the owner of a relation which is gone.
    Oid role() const;
    /// As in `group "a" of stream "b"`.
    const char *description() const;
};

/// Returns its id. One that has none gets a number that no relation of a user's has. It holds nothing back until it
/// has a cursor.
ConsumerId add_consumer(Consumer consumer);
std::optional<Consumer> find_consumer(ConsumerId id, Snapshot snapshot = nullptr);
std::optional<Consumer> find_consumer(ConsumerId leader, const char *name);
/// In order of name.
pg::Vector<Consumer> consumers_led_by(ConsumerId leader, Snapshot snapshot = nullptr);
/// It writes only if something has changed.
void store_consumer(const Consumer &consumer);
/// Records that the consumer has had to start again from the tables' rows.
void count_reseed(ConsumerId id, const char *reason);
/// With its cursor and its subscriptions.
void remove_consumer(ConsumerId id);

/// The subscriptions to the source, and for a stream's a copy for each consumer that it leads.
pg::Vector<Subscription> holds_on(Oid source);

/// When a consumer asks for changes.
enum class Demand { Continuous, Scheduled, OnRequest, None };

/// A row of trickle.subscriptions, but for what the consumer's own row says.
struct Report {
    Oid source;
    const char *state;
    Demand demand;
    std::optional<int64> delivered = {};
    std::optional<int64> acknowledged = {};
    std::optional<int64> queued_transactions = {};
    std::optional<int64> queued_changes = {};
    std::optional<int64> queued_bytes = {};
    /// When the oldest of those was written. Empty if there is no telling.
    std::optional<TimestampTz> oldest = DT_NOEND;
    /// Why it has to be reseeded now, or else was last. It can quote rows, so each kind says who sees it.
    const char *reseed_reason = nullptr;
};

/// What is known of a consumer that reads at its own pace.
struct Reading {
    /// When it was last given changes.
    TimestampTz last_at = 0;
    /// Its cursor gets there only some time later.
    std::optional<core::Frontier> acknowledged = {};
};

/// What the layer that has a kind of consumer tells the feed.
struct ConsumerMethods {
    /// Empty if the current role may not see the consumer.
    pg::Vector<Report> (*report)(const Consumer &consumer) = nullptr;
    Reading (*reading_of)(const Consumer &consumer) = nullptr;
};

ConsumerMethods &methods_of(ConsumerKind kind);

/// For a consumer that has subscriptions of its own: a report for each.
pg::Vector<Report> report_subscriptions(const Consumer &consumer, Demand demand, bool shows_reason);

} // namespace trickle::feed
