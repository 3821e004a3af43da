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
constexpr int cleaned_through_column = 1, widened_at_column = 2;

/// Both sets are stored in one array, in which the number of an omitted column is negative.
Datum column_numbers(const Bitmapset *wanted, const Bitmapset *omitted) {
    pg::Vector<Datum> numbers;
    for (int column : pg::members(wanted))
        numbers.push_back(Int16GetDatum(column));
    for (int column : pg::members(omitted))
        numbers.push_back(Int16GetDatum(-column));
    return PointerGetDatum(
        construct_array(numbers.begin(), numbers.size(), INT2OID, sizeof(int16), true, TYPALIGN_SHORT));
}

Bitmapset *columns_with_sign(Datum stored, int sign) {
    ArrayType *array = DatumGetArrayTypeP(stored);
    Bitmapset *columns = nullptr;
    for (int16 number :
         std::span(reinterpret_cast<int16 *>(ARR_DATA_PTR(array)), ArrayGetNItems(ARR_NDIM(array), ARR_DIMS(array))))
        if (number * sign > 0)
            columns = bms_add_member(columns, number * sign);
    return columns;
}

Subscription subscription_from(const pg::Row &row) {
    return {row.oid(0), row.oid(1), columns_with_sign(row[2], 1),
            row.is_null(3) ? std::nullopt : std::optional(frontier_from(row[3])), columns_with_sign(row[2], -1)};
}

pg::Vector<Subscription> read_subscriptions(const pg::Catalog &catalog, Oid key) {
    pg::Vector<Subscription> found;
    for (const pg::Row &row : catalog.select({key}))
        found.push_back(subscription_from(row));
    return found;
}

/// A corrupt one counts as missing: that fails closed too, and unlike an error it lets a repair replace it.
std::optional<core::Frontier> read_frontier(const pg::Catalog &catalog, Oid key, int column = 1) {
    std::optional<pg::Row> row = catalog.find({key});
    if (!row || !core::is_encoded_frontier(pg::payload((*row)[column])))
        return std::nullopt;
    return frontier_from((*row)[column]);
}

void store_retention_column(Oid source, int column, const core::Frontier &frontier) {
    if (std::optional<pg::Row> row = retention.find({source})) {
        row->set(column, frontier_datum(frontier));
        retention.update(*row);
    }
}

Source source_from(const pg::Row &row) {
    return {.relation = row.oid(0),
            .method = row.keyword<Method>(1, method_names),
            .wants_wal = DatumGetBool(row[2]),
            .proof = DatumGetUInt64(row[3]),
            .segments = pg::oid_array_items(row[4]),
            .active_segment = row.oid(5),
            .is_logged = DatumGetBool(row[6]),
            .is_read = DatumGetBool(row[7]),
            .columns = columns_with_sign(row[8], 1),
            .layout_version = row.int8(9),
            .is_ordered = DatumGetBool(row[10]),
            .omitted = columns_with_sign(row[8], -1)};
}

} // namespace

std::optional<Source> find_source(Oid relation, Snapshot snapshot) {
    std::optional<pg::Row> row = sources.find({relation}, snapshot);
    return row ? std::optional(source_from(*row)) : std::nullopt;
}

pg::Vector<Source> all_sources() {
    pg::Vector<Source> all;
    for (const pg::Row &row : sources.select({}))
        all.push_back(source_from(row));
    return all;
}

void store_source(const Source &source) {
    if (pg::exists(source.relation))
        CacheInvalidateRelcacheByRelid(source.relation);
    sources.put({source.relation},
                {source.relation, CStringGetTextDatum(method_names[static_cast<int>(source.method)]),
                 BoolGetDatum(source.wants_wal), UInt64GetDatum(source.proof), pg::oid_array(source.segments.span()),
                 source.active_segment, BoolGetDatum(source.is_logged), BoolGetDatum(source.is_read),
                 column_numbers(source.columns, source.omitted), Int64GetDatum(source.layout_version),
                 BoolGetDatum(source.is_ordered)});
}

void remove_source(Oid relation) {
    if (pg::exists(relation))
        CacheInvalidateRelcacheByRelid(relation);
    sources.remove({relation});
    retention.remove({relation});
    subscriptions_by_source.remove({relation});
}

pg::Vector<Subscription> subscriptions_of(Consumer consumer) {
    return read_subscriptions(subscriptions, consumer);
}

pg::Vector<Subscription> subscriptions_to(Oid source) {
    return read_subscriptions(subscriptions_by_source, source);
}

std::optional<Subscription> find_subscription(Consumer consumer, Oid source) {
    std::optional<pg::Row> row = subscriptions.find({consumer, source});
    return row ? std::optional(subscription_from(*row)) : std::nullopt;
}

void store_subscription(const Subscription &subscription) {
    subscriptions.put(
        {subscription.consumer, subscription.source},
        {subscription.consumer, subscription.source, column_numbers(subscription.columns, subscription.omitted),
         subscription.ordered_since ? pg::NullableValue(frontier_datum(*subscription.ordered_since)) : std::nullopt});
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
    store_retention_column(source, cleaned_through_column, frontier);
}

void store_widened_at(Oid source, const core::Frontier &frontier) {
    store_retention_column(source, widened_at_column, frontier);
}

void start_retention(Oid source, const core::Frontier &frontier) {
    retention.put({source}, {source, frontier_datum(frontier), frontier_datum(frontier)});
}

bool is_recorded_after(Oid source, const core::Frontier &frontier) {
    auto is_behind = [&](const std::optional<core::Frontier> &mark) { return mark && !frontier.includes(*mark); };
    return !is_behind(find_cleaned_through(source)) && !is_behind(read_frontier(retention, source, widened_at_column));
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
        running.push_back(own);
    // But it lists twice one that is in the middle of PREPARE, whose changes would then be read twice.
    running.sort_distinct();
    return {.xmax = xmax, .running = running.span()};
}

void push_snapshot_of(const core::Frontier &frontier, Snapshot earlier) {
    pg::Vector<TransactionId> running;
    for (core::Xid xid : frontier.running)
        running.push_back(static_cast<TransactionId>(xid));
    SnapshotData snapshot = *earlier;
    snapshot.xmax = static_cast<TransactionId>(frontier.xmax);
    snapshot.xip = running.begin();
    snapshot.xcnt = running.size();
    // A frontier has no subtransactions, so the server is to look up their parents.
    snapshot.subxcnt = 0;
    snapshot.suboverflowed = true;
    snapshot.curcid = FirstCommandId;
    PushCopiedSnapshot(&snapshot);
}

} // namespace trickle::feed
