// Sharing a group's partitions among those who ask for a lease.
//
// Each call evens out the caller's own share. It gives up what it has too many of, and takes what is spare, what
// belongs to a lease that has ended, and the excess of a holder that has nothing in hand. So a partition never leaves a
// holder that may be working on it, unless that holder calls or its lease runs out.
#pragma once

#include "relay/groups/checkpoint.hpp"

namespace trickle::relay {

/// Returns the token of the holder's share, or nothing while that is empty. The caller shares the Group lock.
std::optional<int64> acquire_share(const Standing &standing, const char *holder, TimestampTz expires_at);

} // namespace trickle::relay
