#include "live/subscription.hpp"

#include "live/quota.hpp"
#include "live/result.hpp"
#include "live/signals.hpp"
#include "pg/catalog.hpp"
#include "pg/fence.hpp"
#include "pg/locks.hpp"

namespace trickle::live {

namespace {

constexpr pg::Catalog subscriptions("live_subscription");
constexpr pg::Catalog subscriptions_by_identity("live_subscription", "live_subscription_by_identity");
constexpr pg::Catalog subscriptions_by_role("live_subscription", "live_subscription_by_role");
constexpr pg::Catalog subscriptions_by_expiry("live_subscription", "live_subscription_by_expiry");
constexpr pg::Catalog notices("live_notice");

enum SubscriptionColumn { id_column, query_column, identity_column, role_column, created_column, expiry_column };

/// Later than it need be, so that most calls write nothing.
Datum next_expiry(const Definition &definition) {
    return TimestampTzGetDatum(GetCurrentTimestamp() + definition.idle_timeout + definition.idle_timeout / 4);
}

void remove_locked(const pg::Row &row) {
    subscriptions.remove({row[id_column]});
    post_notice(row.string(query_column), row[identity_column]);
}

} // namespace

bool keep_alive(const Definition &definition, int64 id, Datum identity) {
    std::optional<pg::Row> row = subscriptions.find({Int64GetDatum(id)});
    if (!row)
        return false;
    bool has_moved = pg::payload((*row)[identity_column]) != pg::payload(identity);
    bool is_due = DatumGetTimestampTz((*row)[expiry_column]) < GetCurrentTimestamp() + definition.idle_timeout;
    if ((has_moved || is_due) && !XactReadOnly && subscriptions.try_lock(*row)) {
        if (has_moved)
            post_notice(definition.name, (*row)[identity_column]);
        row->set(identity_column, identity);
        row->set(expiry_column, next_expiry(definition));
        subscriptions.update(*row);
    }
    return true;
}

void add_subscription(const Definition &definition, int64 id, Datum identity) {
    // Counting those of open transactions too is what lets the lock go before this one ends.
    SnapshotData uncommitted;
    InitDirtySnapshot(uncommitted);
    Oid role = GetUserId();
    pg::lock(pg::Lock::Quota, role, ExclusiveLock);
    if (!subscriptions.find({Int64GetDatum(id)}, &uncommitted)) {
        if (int64 quota = subscription_quota(role); subscriptions_by_role.count({role}, &uncommitted) >= quota)
            ereport(
                ERROR, errcode(pg::live_quota_exceeded),
                errmsg("role \"%s\" cannot have more than " INT64_FORMAT " live subscriptions",
                       GetUserNameFromId(role, false), quota),
                errhint(
                    "End some with trickle.live_unsubscribe(), or raise trickle.max_live_subscriptions for the role."));
        subscriptions.insert({Int64GetDatum(id), CStringGetTextDatum(definition.name), identity, role,
                              TimestampTzGetDatum(GetCurrentTimestamp()), next_expiry(definition)});
    }
    pg::unlock(pg::Lock::Quota, role, ExclusiveLock);
}

void end_subscription(int64 id) {
    while (std::optional<pg::Row> row = subscriptions.find({Int64GetDatum(id)}))
        if (subscriptions.try_lock(*row, LockWaitBlock))
            remove_locked(*row);
}

bool has_subscription(Datum identity) {
    return subscriptions_by_identity.find({identity}).has_value();
}

void end_subscriptions_to(const char *live_query) {
    for (const pg::Row &row : subscriptions.select({}))
        if (pg::payload(row[query_column]) == live_query && subscriptions.try_lock(row))
            subscriptions.remove({row[id_column]});
}

bool end_idle_subscriptions() {
    for (TimestampTz now = GetCurrentTimestamp(), from = DT_NOBEGIN;; from++) {
        std::optional<pg::Row> row = subscriptions_by_expiry.nearest({TimestampTzGetDatum(from)});
        if (!row || DatumGetTimestampTz((*row)[expiry_column]) > now)
            return row || from != DT_NOBEGIN;
        from = DatumGetTimestampTz((*row)[expiry_column]);
        if (subscriptions.try_lock(*row))
            remove_locked(*row);
    }
}

void post_notice(const char *live_query, Datum identity) {
    notices.insert({CStringGetTextDatum(live_query), Int64GetDatum(new_id()), identity});
    call_worker_at_commit(live_query);
}

pg::Vector<Datum> take_notices(const char *live_query) {
    pg::Vector<Datum> identities;
    for (const pg::Row &row : notices.select({CStringGetTextDatum(live_query)})) {
        identities.push_back(row[2]);
        notices.remove({row[0], row[1]});
    }
    return identities;
}

pg::Vector<const char *> noticed_queries() {
    pg::Vector<const char *> names;
    for (const pg::Row &row : notices.select({}))
        if (names.empty() || pg::payload(row[0]) != names.back())
            names.push_back(row.string(0));
    return names;
}

} // namespace trickle::live
