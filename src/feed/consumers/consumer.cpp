#include "feed/consumers/consumer.hpp"

#include "feed/consumers/cleanup.hpp"
#include "feed/buffers/reader.hpp"
#include "feed/consumers/subscribe.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/roles.hpp"
#include "pg/values/json.hpp"

namespace trickle::feed {

namespace {

const pg::Catalog<Consumer> consumers("consumer", [](Consumer &row, pg::Columns &column) {
    column("id", row.id);
    column("kind", row.kind, consumer_kinds);
    column("leader", row.leader);
    column("name", row.name);
    column("owner", row.owner);
    column("reseed_count", row.reseed_count);
    column("reseed_reason", row.reseed_reason);
});
const auto consumers_by_leader = consumers.by("consumer_by_leader");

constexpr const char *kind_words[] = {"stream table", "output delta consumer", "stream", "resume window",
                                      "group",        "transformation",        "sync",   "live query"};
static_assert(std::size(kind_words) == std::size(consumer_kinds));
constexpr const char *demand_names[] = {"CONTINUOUS", "SCHEDULED", "ON_REQUEST", "NONE"};

} // namespace

Oid Consumer::role() const {
    Oid relation = OidIsValid(leader) ? leader : id;
    return OidIsValid(owner) || !pg::exists(relation) ? owner : pg::owner_of(relation);
}

const char *Consumer::description() const {
    const char *word = kind_words[static_cast<int>(kind)];
    const char *own = name ? psprintf("%s \"%s\"", word, name) : pg::exists(id) ? pg::qualified_name(id) : word;
    return OidIsValid(leader) && kind != ConsumerKind::OutputDelta
               ? psprintf("%s of stream \"%s\"", own, get_rel_name(leader))
               : own;
}

ConsumerId add_consumer(Consumer consumer) {
    for (ConsumerId number = 1; !OidIsValid(consumer.id); number++) {
        if (number == FirstNormalObjectId)
            ereport(
                ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
                errmsg("a database cannot have more than %d streams, groups, live queries and output delta consumers",
                       FirstNormalObjectId - 1),
                errhint("Drop those that are no longer read."));
        if (!consumers.has({number}) && pg::try_lock(pg::Lock::Cursor, number, ExclusiveLock) &&
            !consumers.has({number}))
            consumer.id = number;
    }
    consumers.put(consumer);
    return consumer.id;
}

std::optional<Consumer> find_consumer(ConsumerId id, Snapshot snapshot) {
    return consumers.find({id}, snapshot);
}

std::optional<Consumer> find_consumer(ConsumerId leader, const char *name) {
    return consumers_by_leader.find({leader, name});
}

pg::Vector<Consumer> consumers_led_by(ConsumerId leader, Snapshot snapshot) {
    return consumers_by_leader.select({leader}, snapshot);
}

void store_consumer(const Consumer &consumer) {
    std::optional<Consumer> old = find_consumer(consumer.id);
    if (!old || old->leader != consumer.leader || !pg::is_same_text(old->name, consumer.name) ||
        old->owner != consumer.owner || old->reseed_count != consumer.reseed_count ||
        !pg::is_same_text(old->reseed_reason, consumer.reseed_reason))
        consumers.put(consumer);
}

void count_reseed(ConsumerId id, const char *reason) {
    if (std::optional<Consumer> consumer = find_consumer(id)) {
        consumer->reseed_count++;
        consumer->reseed_reason = reason;
        consumers.put(*consumer);
    }
}

void remove_consumer(ConsumerId id) {
    unsubscribe(id);
    consumers.remove({id});
}

pg::Vector<Subscription> holds_on(Oid source) {
    pg::Vector<Subscription> holds;
    for (const Subscription &subscription : subscriptions_to(source)) {
        holds.push_back(subscription);
        if (subscription.ordered_since)
            for (const Consumer &led : consumers_led_by(subscription.consumer))
                holds.push_back(subscription).consumer = led.id;
    }
    return holds;
}

ConsumerMethods &methods_of(ConsumerKind kind) {
    static ConsumerMethods all[std::size(consumer_kinds)];
    return all[static_cast<int>(kind)];
}

pg::Vector<Report> report_subscriptions(const Consumer &consumer, Demand demand, bool shows_reason) {
    pg::Vector<Report> reports;
    int64 position = cursor_position(consumer.id);
    for (const Subscription &subscription : subscriptions_of(consumer.id)) {
        Report &report = reports.push_back({subscription.source, "ACTIVE", demand, position, position});
        report.reseed_reason = shows_reason ? consumer.reseed_reason : nullptr;
        std::optional<core::Frontier> from = live_cursor(subscription);
        if (from && is_buffer_locked(subscription.source)) {
            report.oldest.reset();
        } else if (std::optional<Backlog> backlog =
                       from ? measure_backlog(subscription.source, *from, committed_frontier(GetActiveSnapshot()))
                            : std::nullopt;
                   backlog && !backlog->is_interrupted) {
            report.queued_transactions = backlog->transactions;
            report.queued_changes = backlog->changes;
            report.queued_bytes = backlog->bytes;
            report.oldest = backlog->oldest.value_or(DT_NOEND);
        } else {
            report.state = "RESEED_REQUIRED";
        }
    }
    return reports;
}

TRICKLE_SQL_FUNCTION(trickle_subscriptions) {
    InitMaterializedSRF(fcinfo, 0);
    for (const Consumer &consumer : consumers.select({}))
        if (auto report = methods_of(consumer.kind).report)
            for (const Report &each : report(consumer)) {
                TimestampTz now = GetCurrentTimestamp();
                pg::return_row(fcinfo,
                               {CStringGetTextDatum(consumer_kinds[static_cast<int>(consumer.kind)]),
                                CStringGetTextDatum(consumer.name ? consumer.name
                                                                  : OidOutputFunctionCall(F_REGCLASSOUT, consumer.id)),
                                each.source, CStringGetTextDatum(each.state), each.queued_transactions,
                                each.queued_changes, each.queued_bytes, each.delivered, each.acknowledged,
                                each.oldest
                                    ? IntervalPGetDatum(pg::make<Interval>(now - std::min(now, *each.oldest), 0, 0))
                                    : pg::NullableValue(),
                                Int64GetDatum(consumer.reseed_count), pg::text_or_null(each.reseed_reason),
                                CStringGetTextDatum(demand_names[static_cast<int>(each.demand)])});
            }
    return 0;
}

} // namespace trickle::feed
