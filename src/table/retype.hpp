// ALTER COLUMN TYPE on a column that stream tables use. The server refuses that while a rule depends on the column,
// so each query is put aside as text before the command, and analyzed anew after it.
#pragma once

#include "pg/server.hpp"

namespace trickle::table {

void set_queries_aside(Oid relation, const AlterTableStmt *statement);
/// Raises if a query is no longer valid.
void take_queries_back();

} // namespace trickle::table
