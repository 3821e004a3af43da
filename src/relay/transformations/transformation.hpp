// Giving a transformation's handler its changes. The caller holds the transformation's lock.
#pragma once

#include "relay/groups/checkpoint.hpp"
#include "relay/groups/quarantine.hpp"

namespace trickle::relay {

/// Raises unless the handler can be called, and the options are sound.
void check_transformation(const Group &group);

/// Applies a batch and acknowledges it, or pauses the transformation at the change that its handler fails on. Returns
/// whether there may be more. Raises if the failure is one that may pass.
bool advance_transformation(Standing &standing);

/// Returns false if the change has not paused the transformation, or for a replay or a drop is not in quarantine.
bool resolve_poison(Standing &standing, const char *change_id, Remedy remedy);
void clear_poison(Group &group);

} // namespace trickle::relay
