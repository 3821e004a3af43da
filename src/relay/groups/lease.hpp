// The exclusive right to read and acknowledge for a group.
#pragma once

#include "relay/groups/group.hpp"

namespace trickle::relay {

/// Returns the fencing token, or nothing while another holds the lease.
std::optional<int64> acquire_lease(const Group &group, const char *holder, TimestampTz expires_at);

/// Raises TK040 unless the token is that of a lease which has not run out.
void require_lease(const Group &group, int64 token);

/// Ends the lease if it has this token, or with none whichever it has. The caller holds the group's lock.
void end_lease(const Group &group, std::optional<int64> token = {});

} // namespace trickle::relay
