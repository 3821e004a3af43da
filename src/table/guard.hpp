// What keeps a stream table's rows from changing other than by a refresh.
#pragma once

#include "pg/server.hpp"

namespace trickle::table {

/// Gives the table the trigger that refuses writes, and its dependencies, unless it has them. No dump has either.
void guard(Oid table);
void unguard(Oid table);
/// Changes if the trigger is ever disabled or replaced. Zero unless it is in working order.
uint64 guard_stamp(Oid table);

/// Raises if a crash or another table could change its rows.
void require_self_contained(Oid table);

} // namespace trickle::table
