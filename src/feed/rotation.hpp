// Giving a buffer's space back without vacuum, which any old snapshot holds up. Writers are sent to another segment,
// and the one that they left is truncated once it has been read. Both return false if a lock was not to be had.
#pragma once

#include "pg/server.hpp"

namespace trickle::feed {

enum class Rotation { WhenFull, Now };

bool rotate(Oid source, Rotation when);
bool empty_spent_segments(Oid source);

} // namespace trickle::feed
