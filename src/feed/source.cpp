#include "feed/source.hpp"

#include "pg/fence.hpp"
#include "pg/snapshots.hpp"

namespace trickle::feed {

namespace {

constexpr pg::Catalog sources("source");
constexpr pg::Catalog retention("retention");
constexpr pg::Catalog cursors("consumer_cursor");
constexpr pg::Catalog subscriptions("subscription");
constexpr pg::Catalog subscriptions_by_source("subscription", "subscription_by_source");
constexpr int widened_at_column = 5;

pg::Vector<Subscription> read_subscriptions(const pg::Catalog &catalog, Oid key) {
    pg::Vector<Subscription> found;
    for (const pg::Row &row : catalog.select({key}))
        found.push_back({row.oid(0), row.oid(1), pg::int2_array_members(row[2])});
    return found;
}

/// A corrupt one counts as missing: that fails closed too, and unlike an error it lets a repair replace it.
std::optional<core::Frontier> read_frontier(const pg::Catalog &catalog, Oid key, int column = 1) {
    std::optional<pg::Row> row = catalog.find({key});
    if (!row || !core::is_encoded_frontier(pg::payload((*row)[column])))
        return std::nullopt;
    return frontier_from((*row)[column]);
}

} // namespace

std::optional<Source> find_source(Oid relation) {
    std::optional<pg::Row> row = sources.find({relation});
    if (!row)
        return std::nullopt;
    return Source{relation,
                  row->oid(1),
                  DatumGetBool((*row)[2]),
                  pg::int2_array_members((*row)[3]),
                  row->int8(4),
                  (*row)[widened_at_column]};
}

void store_source(const Source &source) {
    CacheInvalidateRelcacheByRelid(source.relation);
    sources.put({source.relation},
                {source.relation, source.buffer, BoolGetDatum(source.uses_triggers), pg::int2_array(source.columns),
                 Int64GetDatum(source.layout_version), source.widened_at});
}

void remove_source(Oid relation) {
    if (SearchSysCacheExists1(RELOID, ObjectIdGetDatum(relation)))
        CacheInvalidateRelcacheByRelid(relation);
    sources.remove({relation});
    retention.remove({relation});
}

pg::Vector<Subscription> subscriptions_of(Consumer consumer) {
    return read_subscriptions(subscriptions, consumer);
}

pg::Vector<Subscription> subscriptions_to(Oid source) {
    return read_subscriptions(subscriptions_by_source, source);
}

void store_subscription(const Subscription &subscription) {
    subscriptions.put({subscription.consumer, subscription.source},
                      {subscription.consumer, subscription.source, pg::int2_array(subscription.columns)});
}

void remove_subscription(Consumer consumer, Oid source) {
    subscriptions.remove({consumer, source});
}

std::optional<core::Frontier> find_cursor(Consumer consumer) {
    return read_frontier(cursors, consumer);
}

void store_cursor(Consumer consumer, const core::Frontier &frontier) {
    cursors.put({consumer}, {consumer, frontier_datum(frontier)});
}

void remove_cursor(Consumer consumer) {
    cursors.remove({consumer});
}

std::optional<core::Frontier> find_cleaned_through(Oid source) {
    return read_frontier(retention, source);
}

void store_cleaned_through(Oid source, const core::Frontier &frontier) {
    retention.put({source}, {source, frontier_datum(frontier)});
}

bool is_recorded_after(Oid source, const core::Frontier &frontier) {
    auto is_behind = [&](const std::optional<core::Frontier> &mark) { return mark && !frontier.includes(*mark); };
    return !is_behind(find_cleaned_through(source)) && !is_behind(read_frontier(sources, source, widened_at_column));
}

Datum frontier_datum(const core::Frontier &frontier) {
    core::Memory &memory = pg::arena();
    return pg::varlena_datum(pg::call_core([&] { return core::encode(frontier, memory); }));
}

core::Frontier frontier_from(Datum stored) {
    core::Memory &memory = pg::arena();
    std::string_view bytes = pg::payload(stored);
    return pg::call_core([&] { return core::decode_frontier(bytes, memory); });
}

core::Frontier committed_frontier(Snapshot snapshot) {
    core::Xid xmax = pg::full_xid(snapshot->xmax);
    pg::Vector<core::Xid> running;
    for (TransactionId xid : std::span(snapshot->xip, snapshot->xcnt))
        running.push_back(xmax - static_cast<uint32>(snapshot->xmax - xid));
    // A snapshot never lists the transaction that took it.
    core::Xid own = U64FromFullTransactionId(GetTopFullTransactionIdIfAny());
    if (own != 0 && own < xmax)
        running.intern(own);
    std::sort(running.begin(), running.end());
    return {.xmax = xmax, .running = running.span()};
}

} // namespace trickle::feed
