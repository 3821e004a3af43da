// Bringing stream tables back from a dump, which has each as a plain table with its rule.
#pragma once

#include "pg/server.hpp"

namespace trickle::table {

/// Makes a stream table of one that has just got the rule. It does not look at the query's relations, which may be
/// stubs or lack their keys and policies still.
void adopt(Oid table);
/// The reverse, for one that is about to lose the rule. It keeps its rows.
void disown(Oid table);

/// Whether the table came from a dump that some session may still be restoring.
bool awaits_restore(Oid table);
/// Says that this session restores no more. Its end says the same.
void end_restore();

/// Puts back what pg_upgrade leaves out of each table.
void guard_all();

// What keeps a stream table's rows from changing other than by a refresh.

/// Gives the table the trigger that refuses writes, and its dependencies, unless it has them. No dump has either.
void guard(Oid table);
void unguard(Oid table);
/// Changes if the trigger is ever disabled or replaced. Zero unless it is in working order.
uint64 guard_stamp(Oid table);

/// Raises if a crash or another table could change its rows.
void require_self_contained(Oid table);

} // namespace trickle::table
