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

} // namespace trickle::table
