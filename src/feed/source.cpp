#include "feed/source.hpp"

#include "pg/fence.hpp"
#include "pg/session/snapshots.hpp"
#include "pg/session/locks.hpp"
#include "core/hash.hpp"
#include "pg/values/values.hpp"
#include "pg/trees/nodes.hpp"

namespace trickle::feed {

namespace {

/// Both sets are stored in one array, in which the number of an omitted column is negative.
void bind_columns(pg::Columns &column, Bitmapset *&wanted, Bitmapset *&omitted) {
    pg::Vector<Datum> numbers;
    for (int number : pg::members(wanted))
        numbers.push_back(Int16GetDatum(number));
    for (int number : pg::members(omitted))
        numbers.push_back(Int16GetDatum(-number));
    Datum stored =
        PointerGetDatum(construct_array(numbers.begin(), numbers.size(), INT2OID, sizeof(int16), true, TYPALIGN_SHORT));
    column("column_numbers", stored, INT2ARRAYOID);
    ArrayType *array = DatumGetArrayTypeP(stored);
    wanted = omitted = nullptr;
    for (int16 number :
         std::span(reinterpret_cast<int16 *>(ARR_DATA_PTR(array)), ArrayGetNItems(ARR_NDIM(array), ARR_DIMS(array)))) {
        Bitmapset *&set = number > 0 ? wanted : omitted;
        set = bms_add_member(set, std::abs(number));
    }
}

/// The frontiers of these two are decoded only when they are asked for.
struct Retention {
    Oid source;
    Datum cleaned_through;
    Datum widened_at;
    pg::NullableValue started_at = {};
};

struct Cursor {
    ConsumerId consumer;
    Datum frontier;
    int64 position;
};

const pg::Catalog<Source> sources("source", [](Source &row, pg::Columns &column) {
    column("source", row.relation);
    column("method", row.method, method_names);
    column("wants_wal", row.wants_wal);
    column("proof", row.proof);
    column("segments", row.segments);
    column("active_segment", row.active_segment);
    column("is_logged", row.is_logged);
    column("is_read", row.is_read);
    bind_columns(column, row.columns, row.omitted);
    column("layout_version", row.layout_version);
    column("is_ordered", row.is_ordered);
});

const pg::Catalog<Subscription> subscriptions("subscription", [](Subscription &row, pg::Columns &column) {
    column("consumer", row.consumer);
    column("source", row.source);
    bind_columns(column, row.columns, row.omitted);
    column("ordered_since", row.ordered_since);
    column.packed("route", row.route);
});
const auto subscriptions_by_source = subscriptions.by("subscription_by_source");

const pg::Catalog<Retention> retentions("retention", [](Retention &row, pg::Columns &column) {
    column("source", row.source);
    column("cleaned_through", row.cleaned_through, BYTEAOID);
    column("widened_at", row.widened_at, BYTEAOID);
    column("started_at", row.started_at, BYTEAOID);
});

const pg::Catalog<Cursor> cursors("consumer_cursor", [](Cursor &row, pg::Columns &column) {
    column("consumer", row.consumer);
    column("frontier", row.frontier, BYTEAOID);
    column("cursor_position", row.position);
});

/// A corrupt one counts as missing: that fails closed too, and unlike an error it lets a repair replace it.
template <class Row>
std::optional<core::Frontier> frontier_in(const std::optional<Row> &row, Datum Row::*member) {
    if (!row || !core::is_encoded_frontier(pg::payload((*row).*member)))
        return std::nullopt;
    return frontier_from((*row).*member);
}

void store_retention(Oid source, Datum Retention::*member, const core::Frontier &frontier) {
    if (std::optional<Retention> row = retentions.find({source})) {
        (*row).*member = frontier_datum(frontier);
        retentions.put(*row);
    }
}

} // namespace

RouteValue RouteValue::of(int column, Datum value, int length, bool by_value) {
    Datum scratch;
    return {column, static_cast<uint32>(core::hash_bytes(pg::image(value, length, by_value, scratch), 0))};
}

std::optional<Source> find_source(Oid relation, Snapshot snapshot) {
    return sources.find({relation}, snapshot);
}

pg::Vector<Source> all_sources() {
    return sources.select({});
}

void store_source(const Source &source) {
    if (pg::exists(source.relation))
        CacheInvalidateRelcacheByRelid(source.relation);
    sources.put(source);
}

void remove_source(Oid relation) {
    if (pg::exists(relation))
        CacheInvalidateRelcacheByRelid(relation);
    sources.remove({relation});
    retentions.remove({relation});
    subscriptions_by_source.remove({relation});
}

pg::Vector<Subscription> subscriptions_of(ConsumerId consumer) {
    return subscriptions.select({consumer});
}

bool has_subscriptions(ConsumerId consumer) {
    return subscriptions.has({consumer});
}

pg::Vector<Subscription> subscriptions_to(Oid source) {
    return subscriptions_by_source.select({source});
}

std::optional<Subscription> find_subscription(ConsumerId consumer, Oid source) {
    return subscriptions.find({consumer, source});
}

void store_subscription(const Subscription &subscription) {
    subscriptions.put(subscription);
}

void remove_subscription(ConsumerId consumer, Oid source) {
    subscriptions.remove({consumer, source});
}

std::optional<core::Frontier> find_cursor(ConsumerId consumer) {
    return frontier_in(cursors.find({consumer}), &Cursor::frontier);
}

int64 cursor_position(ConsumerId consumer) {
    return cursors.find({consumer}).value_or(Cursor{}).position;
}

void store_cursor(ConsumerId consumer, const core::Frontier &frontier) {
    std::optional<Cursor> old = cursors.find({consumer});
    cursors.put({consumer, frontier_datum(frontier), old ? old->position + 1 : 0});
}

void remove_cursor(ConsumerId consumer) {
    cursors.remove({consumer});
}

std::optional<core::Frontier> find_cleaned_through(Oid source) {
    return frontier_in(retentions.find({source}), &Retention::cleaned_through);
}

void store_cleaned_through(Oid source, const core::Frontier &frontier) {
    pg::check_invariant("cleanup only moves on, under the source's Feed lock", [&] {
        return pg::is_locked(pg::Lock::Feed, source, ExclusiveLock) &&
               frontier.includes(find_cleaned_through(source).value_or(frontier));
    });
    store_retention(source, &Retention::cleaned_through, frontier);
}

void store_widened_at(Oid source, const core::Frontier &frontier) {
    store_retention(source, &Retention::widened_at, frontier);
}

void start_retention(Oid source, const core::Frontier &frontier) {
    Datum start = frontier_datum(frontier);
    retentions.put({source, start, start, start});
}

bool has_restarted_after(Oid source, const core::Frontier &frontier) {
    pg::NullableValue start = retentions.find({source}).value_or(Retention{}).started_at;
    return start && !frontier.includes(frontier_from(*start));
}

bool is_recorded_after(Oid source, const core::Frontier &frontier) {
    auto is_behind = [&](const std::optional<core::Frontier> &mark) { return mark && !frontier.includes(*mark); };
    return !is_behind(find_cleaned_through(source)) &&
           !is_behind(frontier_in(retentions.find({source}), &Retention::widened_at));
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
    // A standby cannot tell transactions from subtransactions, and lists them together.
    for (TransactionId xid : snapshot->takenDuringRecovery ? std::span(snapshot->subxip, snapshot->subxcnt)
                                                           : std::span(snapshot->xip, snapshot->xcnt))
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
