// Creating, altering, repairing and forgetting stream tables.
#pragma once

#include "table/definition.hpp"
#include "table/state.hpp"

namespace trickle::table {

/// Raises unless the text is one SELECT.
Query *analyze_query(const char *sql);

/// Uses the options in `definition`, and fills in the rest.
Oid create(RangeVar *name, Query *query, Definition definition, bool initialize);

/// Stores options that have changed, and a new query if there is one. The caller holds the refresh lock.
void alter(Definition definition, Query *query);

void repair(Oid table, Initiator initiator);

/// If the table is due for a new fill, sets up the capture for it and returns true. That can lock a source, so a
/// caller who commits before the fill spares its users the wait.
bool mend_capture(Oid table, bool is_known_broken);

/// Removes every trace of a stream table that has been dropped.
void forget(Oid table);

} // namespace trickle::table
