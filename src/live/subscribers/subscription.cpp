#include "live/subscribers/subscription.hpp"

#include "live/results/result.hpp"
#include "live/worker/signals.hpp"
#include "pg/catalog/catalog.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"

namespace trickle::live {

namespace {

struct Subscription {
    int64 id;
    const char *live_query;
    Datum identity;
    Oid role;
    TimestampTz created_at;
    TimestampTz expires_at;
    uint64 user;
    ItemPointerData place = {};
};

struct Notice {
    const char *live_query;
    int64 id;
    Datum identity;
};

const pg::Catalog<Subscription> subscriptions("live_subscription", [](Subscription &row, pg::Columns &column) {
    column("id", row.id);
    column("live_query", row.live_query);
    column("identity_digest", row.identity, BYTEAOID);
    column("role_id", row.role);
    column("created_at", row.created_at, TIMESTAMPTZOID);
    column("expires_at", row.expires_at, TIMESTAMPTZOID);
    column("user_digest", row.user);
    column.place(row.place);
});
const auto subscriptions_by_identity = subscriptions.by("live_subscription_by_identity");
const auto subscriptions_by_role = subscriptions.by("live_subscription_by_role");
const auto subscriptions_by_expiry = subscriptions.by("live_subscription_by_expiry");

const pg::Catalog<Notice> notices("live_notice", [](Notice &row, pg::Columns &column) {
    column("live_query", row.live_query);
    column("id", row.id);
    column("identity_digest", row.identity, BYTEAOID);
});

/// Later than it need be, so that most calls write nothing.
TimestampTz next_expiry(const Definition &definition) {
    return GetCurrentTimestamp() + definition.idle_timeout + definition.idle_timeout / 4;
}

void refuse_subscription(const char *message) {
    ereport(ERROR, errcode(pg::live_quota_exceeded), errmsg_internal("%s", message),
            errhint("End some with trickle.live_unsubscribe(), or raise trickle.max_live_subscriptions for the role."));
}

void remove_locked(const Subscription &row) {
    subscriptions.remove({row.id});
    post_notice(row.live_query, row.identity);
}

} // namespace

bool keep_alive(const Definition &definition, int64 id, Datum identity) {
    std::optional<Subscription> row = subscriptions.find({id});
    if (!row)
        return false;
    bool has_moved = pg::payload(row->identity) != pg::payload(identity);
    bool is_due = row->expires_at < GetCurrentTimestamp() + definition.idle_timeout;
    if ((has_moved || is_due) && !XactReadOnly && subscriptions.try_lock(row->place)) {
        if (has_moved)
            post_notice(definition.name, row->identity);
        row->identity = identity;
        row->expires_at = next_expiry(definition);
        subscriptions.put(*row);
    }
    return true;
}

void add_subscription(const Definition &definition, int64 id, Datum identity, uint64 user) {
    // Counting those of open transactions too is what lets the lock go before this one ends.
    SnapshotData uncommitted;
    InitDirtySnapshot(uncommitted);
    Oid role = GetUserId();
    pg::lock(pg::Lock::Quota, role, ExclusiveLock);
    if (!subscriptions.find({id}, &uncommitted)) {
        int64 quota = subscription_quota(role), left = quota - subscriptions_by_role.count({role}, &uncommitted);
        if (left <= 0)
            refuse_subscription(psprintf("role \"%s\" cannot have more than " INT64_FORMAT " live subscriptions",
                                         GetUserNameFromId(role, false), quota));
        if (user != 0 && subscriptions_by_role.count({role, user}, &uncommitted) >= left)
            refuse_subscription(psprintf("this user has as many live subscriptions as role \"%s\" has left for others",
                                         GetUserNameFromId(role, false)));
        subscriptions.insert(
            {id, definition.name, identity, role, GetCurrentTimestamp(), next_expiry(definition), user});
    }
    pg::unlock(pg::Lock::Quota, role, ExclusiveLock);
}

void release_subscription(int64 id) {
    // Longer than the time between two polls, in case it has already been resumed on another connection.
    constexpr core::Microseconds grace = 4 * core::second;
    if (std::optional<Subscription> row = subscriptions.find({id}); row && subscriptions.try_lock(row->place)) {
        row->expires_at = std::min(row->expires_at, GetCurrentTimestamp() + grace);
        subscriptions.put(*row);
    }
}

void end_subscription(int64 id) {
    while (std::optional<Subscription> row = subscriptions.find({id}))
        if (subscriptions.try_lock(row->place, LockWaitBlock))
            remove_locked(*row);
}

bool has_subscription(Datum identity) {
    return subscriptions_by_identity.has({identity});
}

void end_subscriptions_to(const char *live_query) {
    for (const Subscription &row : subscriptions.select({}))
        if (strcmp(row.live_query, live_query) == 0 && subscriptions.try_lock(row.place))
            subscriptions.remove({row.id});
}

bool end_idle_subscriptions() {
    for (TimestampTz now = GetCurrentTimestamp(), from = DT_NOBEGIN;; from++) {
        std::optional<Subscription> row = subscriptions_by_expiry.at_least({from});
        if (!row || row->expires_at > now)
            return row || from != DT_NOBEGIN;
        from = row->expires_at;
        if (subscriptions.try_lock(row->place))
            remove_locked(*row);
    }
}

void post_notice(const char *live_query, Datum identity) {
    notices.insert({live_query, new_id(), identity});
    call_worker_at_commit(live_query);
}

pg::Vector<Datum> take_notices(const char *live_query) {
    pg::Vector<Datum> identities;
    for (const Notice &row : notices.select({live_query})) {
        identities.push_back(row.identity);
        notices.remove({row.live_query, row.id});
    }
    return identities;
}

pg::Vector<const char *> noticed_queries() {
    pg::Vector<const char *> names;
    for (const Notice &row : notices.select({}))
        if (names.empty() || strcmp(row.live_query, names.back()) != 0)
            names.push_back(row.live_query);
    return names;
}

} // namespace trickle::live
