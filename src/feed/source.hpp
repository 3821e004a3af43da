// Which tables are captured, with which columns, and where each consumer has got to.
#pragma once

#include "core/changes/frontier.hpp"
#include "pg/catalog/catalog.hpp"

namespace trickle::feed {

/// The OID of the relation that reads the feed, or the number of another consumer.
using ConsumerId = Oid;

enum class Method { Trigger, Wal, Refresh };
inline constexpr const char *method_names[] = {"TRIGGER", "WAL", "REFRESH"};

/// A row of trickle_store.source, which explains the fields.
struct Source {
    Oid relation;
    Method method;
    bool wants_wal = false;
    uint64 proof = 0;
    pg::Vector<Oid> segments = {};
    Oid active_segment = InvalidOid;
    bool is_logged = true;
    bool is_read = false;
    Bitmapset *columns = nullptr;
    int64 layout_version = 0;
    bool is_ordered = false;
    /// What no subscriber that wants the order has a use for. It is captured all the same if it is in `columns`.
    Bitmapset *omitted = nullptr;
};

/// Of the values that a changed row must have to concern a consumer. It needs one for each column that has any.
struct RouteValue {
    int32 column;
    uint32 hash;

    static RouteValue of(int column, Datum value, int length, bool by_value);
    auto operator<=>(const RouteValue &) const = default;
};
/// In order. Empty if every row does.
using Route = pg::Vector<RouteValue>;

struct Subscription {
    ConsumerId consumer;
    Oid source;
    Bitmapset *columns;
    /// Only for a consumer that wants the order of changes. It reads none that this covers.
    std::optional<core::Frontier> ordered_since = {};
    /// Such a consumer gets all the columns but these.
    Bitmapset *omitted = nullptr;
    Route route = {};
};

std::optional<Source> find_source(Oid relation, Snapshot snapshot = nullptr);
pg::Vector<Source> all_sources();
/// Also tells every backend's capture of the change.
void store_source(const Source &source);
void remove_source(Oid relation);

pg::Vector<Subscription> subscriptions_of(ConsumerId consumer);
/// This one works in any version of the extension.
bool has_subscriptions(ConsumerId consumer);
pg::Vector<Subscription> subscriptions_to(Oid source);
std::optional<Subscription> find_subscription(ConsumerId consumer, Oid source);
void store_subscription(const Subscription &subscription);
void remove_subscription(ConsumerId consumer, Oid source);

std::optional<core::Frontier> find_cursor(ConsumerId consumer);
/// How often it has moved.
int64 cursor_position(ConsumerId consumer);
void store_cursor(ConsumerId consumer, const core::Frontier &frontier);
void remove_cursor(ConsumerId consumer);

/// The source's buffer may lack any batch that this covers.
std::optional<core::Frontier> find_cleaned_through(Oid source);
void store_cleaned_through(Oid source, const core::Frontier &frontier);

/// What the frontier covers may have been captured with fewer columns.
void store_widened_at(Oid source, const core::Frontier &frontier);
/// Sets both.
void start_retention(Oid source, const core::Frontier &frontier);
/// Whether the source's capture has begun anew since the frontier, as it does when it is mended.
bool has_restarted_after(Oid source, const core::Frontier &frontier);

/// False if a change that the frontier does not cover may have been cleaned up, or captured too narrowly.
bool is_recorded_after(Oid source, const core::Frontier &frontier);

Datum frontier_datum(const core::Frontier &frontier);
core::Frontier frontier_from(Datum stored);

/// What the snapshot sees of other transactions, and none of this one.
core::Frontier committed_frontier(Snapshot snapshot);
/// The reverse: pushes a snapshot that shows those transactions. `earlier` is a registered one that sees no others.
void push_snapshot_of(const core::Frontier &frontier, Snapshot earlier);
inline core::Frontier latest_frontier() {
    return committed_frontier(GetLatestSnapshot());
}

} // namespace trickle::feed

template <>
struct trickle::pg::Stored<trickle::core::Frontier>
    : StoredBy<core::Frontier, BYTEAOID, feed::frontier_from, feed::frontier_datum> {};
