// Whether a group has changes to read. Those cannot be computed again, so only a confirmed call discards them.
#pragma once

#include "relay/groups/checkpoint.hpp"

namespace trickle::relay {

/// Whether a transaction between the two positions, neither included, has changed a table that the group selects.
bool has_changes_between(const Standing &standing, int64 after, int64 before);

/// A snapshot is no backlog, and a quarantine is one. It first gives the relay a moment.
bool has_backlog(const Group &group);

/// Raises if any of the stream's groups has one.
void refuse_to_drop_backlogs(Oid stream, const char *hint);

} // namespace trickle::relay
