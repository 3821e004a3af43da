// Holding the sources of a fresh read still.
#pragma once

#include "pg/trees/queries.hpp"

namespace trickle::table {

/// A table with children that a statement reads itself, and how many partitions its planner has found.
struct Parent {
    Oid table;
    int partitions;
};

/// Has the plan lock what these stream tables' queries read, as it would for views: before the statement's snapshot is
/// taken. After a wait for TRUNCATE or ALTER TABLE, an older snapshot would find a source empty. A table is listed once
/// for each of its scans.
void lock_sources(PlannedStmt *plan, const List *tables, std::span<const Parent> parents);

/// No lock of a reader holds off ATTACH PARTITION, and each fresh scan looks for the partitions by itself. So where a
/// statement reaches a table in several ways, this raises SQLSTATE 40001 if that has gained rows so since it was
/// planned.
void require_same_partitions(const PlannedStmt *plan);

} // namespace trickle::table
