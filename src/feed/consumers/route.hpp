// Many consumers of one source may each want only the rows with their own value in a column, such as a tenant's. The
// *router* reads each change once for them all, and records whom it concerns. The place of all the others moves on with
// the router's own, in one write.
#pragma once

#include "feed/source.hpp"

namespace trickle::feed {

bool has_router(Oid source);
/// The cursor, moved past the changes that the router has found not to concern the consumer.
core::Frontier skip_unconcerned(const Subscription &subscription, const core::Frontier &cursor);

struct Routing {
    /// In order.
    pg::Vector<ConsumerId> concerned;
    /// Whether others have yet to read earlier changes. Their places stay behind until a later call finds that they
    /// have.
    bool has_stragglers = false;
};

/// Routes what has been committed. With `adopts`, it first looks for subscriptions that have come, gone or changed,
/// and counts every consumer that is behind as concerned.
Routing route_changes(Oid source, bool adopts);

/// Removes what the router knows of sources that nobody reads any more.
void remove_unused_routes();

} // namespace trickle::feed
