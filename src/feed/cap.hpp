// The cap on how much the consumers of one role may hold back: trickle.max_retention.
#pragma once

#include "feed/source.hpp"

namespace trickle::feed {

/// In bytes. `server_cap`, in kilobytes, is for the roles that have none of their own.
int64 cap_of(Oid role, int server_cap);

/// The subscriptions without which every owner is within its cap, the largest backlogs first.
pg::Vector<Subscription> subscriptions_over_cap(std::span<const Source> sources, int server_cap);

/// Stops keeping the source's changes for those of the subscriptions that are to it. Returns whether it gave up
/// any, which are then still in its buffer.
bool cut_off(Oid source, std::span<const Subscription> over_cap);

} // namespace trickle::feed
