// What keeps a stream table's rows from changing other than by a refresh.
#pragma once

#include "pg/server.hpp"

namespace trickle::table {

/// Gives the table the trigger that refuses writes, and its dependencies, unless it has them. No dump has either.
void guard(Oid table);
/// Raises if the table cannot write to it.
void guard_partition(Oid partition, Oid table);
void unguard(Oid table);
/// Puts back what pg_upgrade leaves out of each table.
void guard_all();
/// Changes if the trigger is ever disabled or replaced. Zero unless it is in working order.
uint64 guard_stamp(Oid table);

/// Has the guard pass over users' writes rather than refuse them, or undoes that.
void ignore_writes(Oid table, bool ignores);
bool ignores_writes(Oid table);

/// Raises if a crash or another table could change its rows.
void require_self_contained(Oid table);

} // namespace trickle::table
