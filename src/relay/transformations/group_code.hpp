// A group's handler and callback: users' functions, which are found by name and run as the stream's owner.
#pragma once

#include "relay/groups/group.hpp"

namespace trickle::relay {

/// Notes whose they are now, so that another role's function of the same name is never called in their place.
void trust_group_functions(Group &group);

/// Raises unless it takes one jsonb, the stream's owner may call it, and its owner is trusted.
Oid find_group_function(const Group &group, const char *name);
/// Calls it under the group's search path.
pg::NullableValue call_group_function(const Group &group, Oid function, Datum argument);

} // namespace trickle::relay
