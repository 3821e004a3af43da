// A stream table's columns, which are those of its query.
#pragma once

#include "pg/server.hpp"
#include "table/definition/definition.hpp"

namespace trickle::table {

/// The columns of a table for the query's result. Raises if it cannot have them.
List *column_definitions(const Query *query);

/// Whether the table's columns can take the query's, one by one. They may have been renamed.
bool has_query_columns(Oid table, const Query *query);

/// The user may have renamed the table's.
enum class Naming { AsInQuery, AsInTable };

/// Keeps the table's first columns for as long as their names are the query's, gives them its types, and replaces the
/// rest. If anything changes, the table counts as not filled, and so may those that are built on it.
void fit_columns(const Definition &definition, const Query *query, Naming naming);

// ALTER COLUMN TYPE on a column that stream tables use. The server refuses that while a rule depends on the column,
// so each query is put aside as text before the command, and analyzed anew after it.

void set_queries_aside(Oid relation, const AlterTableStmt *statement);
/// Raises if a query is no longer valid.
void take_queries_back();

} // namespace trickle::table
