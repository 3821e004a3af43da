#include "feed/followers.hpp"

#include "pg/locks.hpp"

namespace trickle::feed {

namespace {

constexpr pg::Catalog followers("follower");
constexpr pg::Catalog followers_by_leader("follower", "follower_by_leader");

} // namespace

Consumer add_follower(Consumer leader, Oid owner, const char *description) {
    for (Consumer number = 1; number < FirstNormalObjectId; number++)
        if (!find_follower(number) && pg::try_lock(pg::Lock::Follower, number, ExclusiveLock) &&
            !find_follower(number)) {
            store_follower({number, leader, owner, description});
            return number;
        }
    ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
            errmsg("a database cannot have more than %d streams, groups and live queries", FirstNormalObjectId - 1),
            errhint("Drop those that are no longer read."));
    pg_unreachable();
}

std::optional<Follower> find_follower(Consumer consumer) {
    std::optional<pg::Row> row = followers.find({consumer});
    return row ? std::optional(Follower{consumer, row->oid(1), row->oid(2), row->string(3)}) : std::nullopt;
}

void store_follower(const Follower &follower) {
    followers.put({follower.consumer},
                  {follower.consumer, follower.leader, follower.owner, pg::text_or_null(follower.description)});
}

void remove_follower(Consumer consumer) {
    followers.remove({consumer});
    remove_cursor(consumer);
}

pg::Vector<Subscription> holds_on(Oid source) {
    pg::Vector<Subscription> holds;
    for (const Subscription &subscription : subscriptions_to(source)) {
        holds.push_back(subscription);
        if (subscription.ordered_since)
            for (const pg::Row &row : followers_by_leader.select({subscription.consumer}))
                holds.push_back(subscription).consumer = row.oid(0);
    }
    return holds;
}

} // namespace trickle::feed
