// Taking stream tables through migrations of their sources: changes to columns, and swaps of names.
#pragma once

#include "pg/server.hpp"

namespace trickle::table {

// The server refuses ALTER COLUMN TYPE while a rule depends on the column, so each query is put aside as text before
// the command, and analyzed anew after it.

void set_queries_aside(Oid relation, const AlterTableStmt *statement);
/// With `adds_columns`, the source is about to gain some.
void set_query_aside(Oid table, bool adds_columns);
/// Raises if a query is no longer valid.
void take_queries_back();

/// The server refuses to change a table's columns while another stores its rows whole. So the arrangements that do are
/// dropped, and built again by the next refresh.
void release_row_type(Oid relation);

} // namespace trickle::table
