// The locks that a fresh read takes on the sources.
#pragma once

#include "pg/trees/queries.hpp"

namespace trickle::table {

/// Has the plan lock what these stream tables' queries read, as it would for views: before the statement's snapshot is
/// taken. After a wait for TRUNCATE or ALTER TABLE, an older snapshot would find a source empty.
void lock_sources(PlannedStmt *plan, const List *tables);

} // namespace trickle::table
