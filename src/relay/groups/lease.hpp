// The exclusive right to read and acknowledge for a group, or for a share of its partitions.
#pragma once

#include "relay/groups/checkpoint.hpp"

namespace trickle::relay {

/// A row of the table `lease`.
struct Lease {
    feed::ConsumerId group;
    int32 seat = 0;
    const char *holder = nullptr;
    int64 token = 0;
    TimestampTz expires_at = 0;

    bool is_held() const { return holder && GetCurrentTimestamp() < expires_at; }
    bool is_held_by_other_than(const char *other) const { return is_held() && strcmp(holder, other) != 0; }
};

Lease get_lease(feed::ConsumerId group, int seat);
/// Of the seats that have ever been taken, in order.
pg::Vector<Lease> leases_of(feed::ConsumerId group);
void store_lease(const Lease &lease);

/// Returns the fencing token, or nothing while others hold all that there is.
std::optional<int64> acquire_lease(const Group &group, const char *holder, TimestampTz expires_at);

/// The part of the standing that the token is for. Raises TK040 unless that is a lease which has not run out.
Standing share_for(const Standing &standing, int64 token);
/// The same, as it is once the locks for changing it have been taken.
Standing lock_share(const Group &group, int64 token);
/// For a reader that goes on after a position, or acknowledges it. Raises if it cannot have read that far under this
/// token and on this server, in which case it would pass changes that it has never been given.
void require_reached(const Standing &share, int64 token, int64 position);
[[noreturn]] void raise_lease_lost(const Group &group, int64 token, const char *detail);

/// Does nothing unless the token is that of a lease.
void release_lease(const Group &group, int64 token);
/// The caller holds the group's lock.
void end_leases(const Group &group);

} // namespace trickle::relay
