// A follower reads what another consumer, its leader, subscribes to, but has a cursor and an owner of its own.
// One with no leader has subscriptions of its own too.
#pragma once

#include "feed/source.hpp"

namespace trickle::feed {

struct Follower {
    Consumer consumer;
    Consumer leader;
    /// The role whose cap it counts against.
    Oid owner;
    /// For the warning that it has been cut off. Null for none.
    const char *description;
};

/// Returns its number, which no relation of a user's has. It holds nothing back until it has a cursor.
Consumer add_follower(Consumer leader, Oid owner, const char *description);
std::optional<Follower> find_follower(Consumer consumer);
void store_follower(const Follower &follower);
void remove_follower(Consumer consumer);

/// The subscriptions to the source, and a copy of each for every follower of its consumer.
pg::Vector<Subscription> holds_on(Oid source);

} // namespace trickle::feed
