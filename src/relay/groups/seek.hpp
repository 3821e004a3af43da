// Moving a group to a place that its user names, and checking such a name after a failover.
#pragma once

#include "relay/groups/checkpoint.hpp"

namespace trickle::relay {

/// With Start::Position, `at` is a position or a change id, and the group gets what follows it. With Start::Time it
/// gets what was committed from then on. The caller holds the group's lock, and shares the Retain lock.
void seek_group(Standing &standing, Start start, const char *at);

/// For a reader that names the last change that it has handled. Raises TK042 if this server lacks it. Otherwise a
/// group that a failover has stopped goes on.
void confirm_last_change(const Group &group, const char *change_id);

} // namespace trickle::relay
