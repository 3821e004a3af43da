// Creating, repairing and forgetting stream tables.
#pragma once

#include "table/refresh/compiled.hpp"
#include "table/definition/definition.hpp"
#include "table/rollups/partitioning.hpp"

namespace trickle::table {

/// Raises unless the text is one SELECT.
Query *analyze_query(const char *sql);

/// Uses the options in `definition`, and fills in the rest.
Oid create(RangeVar *name, Query *query, Definition definition, bool initialize, std::optional<PartitionBy> by);

// The steps of that, which altering and converting share.

/// For that table, with the session's settings pinned.
Definition as_new(Definition definition, Oid table, const Query *query);
/// Makes a stream table of a table that has the query's columns. It subscribes to nothing yet.
void follow_query(const Definition &definition, const Query *query);
/// Makes the stored definition take effect. With `fill`, the table is filled if what it holds no longer serves.
void establish(const Definition &definition, bool fill, const char *reason_to_refill);
/// Whether a fill could take long, and this transaction can go on to later snapshots after it.
bool may_hold_up_users(const Definition &definition, const Query *query);
/// Refreshes the table until that is over in a moment. It does nothing if each refresh would be whole.
void catch_up(Oid table);
/// For an IMMEDIATE table that is stored as suspended: has it catch up, and only then locks out its writers.
void hand_to_writers(const Definition &definition);

/// Fills those of the tables that a change to their columns has left unfilled.
void refill(std::span<const Oid> tables);

/// Raises if the table is DIFFERENTIAL and its query cannot be.
void require_mode(const Compiled &compiled);

void repair(Oid table, Initiator initiator, bool records_failure = false);

/// If the table is due for a new fill, or has a new partition to read, sets up the capture and returns true. That can
/// lock a source, so a caller who commits before refreshing spares its users the wait.
bool mend_capture(Oid table, bool is_known_broken);

/// Removes every trace of a stream table that has been dropped.
void forget(Oid table);

} // namespace trickle::table
