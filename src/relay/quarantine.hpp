// The transactions that a transformation has been moved past because its handler fails on them. The caller holds the
// transformation's lock.
#pragma once

#include "relay/group.hpp"

namespace trickle::relay {

/// One batch of the transaction at the group's poison position. Parts count from 1.
void quarantine_part(const Group &group, int64 part, Datum changes);
pg::NullableValue find_quarantined_part(const Group &group, const char *change_id, int64 part);

/// Returns false if no such transaction is in quarantine.
bool request_replay(const Group &group, const char *change_id);
/// The change that names the earliest one requested. Null if there is none.
const char *next_replay(const Group &group);
/// With an error, the transaction stays in quarantine.
void end_replay(const Group &group, const char *change_id, const char *error);

} // namespace trickle::relay
