// Creating, altering, repairing and forgetting stream tables.
#pragma once

#include "table/refresh/compiled.hpp"
#include "table/definition/definition.hpp"

namespace trickle::table {

/// Raises unless the text is one SELECT.
Query *analyze_query(const char *sql);

/// Uses the options in `definition`, and fills in the rest.
Oid create(RangeVar *name, Query *query, Definition definition, bool initialize);
/// The same for a table that exists, and has the query's columns.
void follow_query(Oid table, Query *query, Definition definition, bool initialize);

/// Stores options that have changed, and a new query if there is one. The caller holds the refresh lock.
void alter(Definition definition, Query *query);

/// Fills those of the tables that a change to their columns has left unfilled.
void refill(std::span<const Oid> tables);

/// Raises if the table is DIFFERENTIAL and its query cannot be.
void require_mode(const Compiled &compiled);

void repair(Oid table, Initiator initiator);

/// If the table is due for a new fill, or has a new partition to read, sets up the capture and returns true. That can
/// lock a source, so a caller who commits before refreshing spares its users the wait.
bool mend_capture(Oid table, bool is_known_broken);

/// Removes every trace of a stream table that has been dropped.
void forget(Oid table);

/// Makes a stream table of a materialized view that the current role owns, with the options in `definition`.
void convert(Oid view, const Definition &definition);

} // namespace trickle::table
