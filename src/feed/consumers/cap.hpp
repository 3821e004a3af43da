// The cap on how much the consumers of one role may hold back: trickle.max_retention.
#pragma once

#include "feed/source.hpp"
#include "core/scheduling/schedule.hpp"

namespace trickle::feed {

/// In bytes. `server_cap`, in kilobytes, is for the roles that have none of their own.
int64 cap_of(Oid role, int server_cap);

/// How long a stream's reader has to begin with a backlog.
inline constexpr core::Microseconds time_to_begin = 5 * core::second;

struct Excess {
    /// The subscriptions without which every owner is within its cap, the largest backlogs first.
    pg::Vector<Subscription> subscriptions;
    /// One would be among them, but that it has had no time to begin.
    bool has_spared = false;
};

/// The cap is for a consumer that does not keep up, so what it has had no chance to read does not count.
Excess subscriptions_over_cap(std::span<const Source> sources, int server_cap);

/// Stops keeping the source's changes for those of the subscriptions that are to it. Returns whether it gave up
/// any, which are then still in its buffer.
bool cut_off(Oid source, std::span<const Subscription> over_cap);

} // namespace trickle::feed
