// A stream table's columns, which are those of its query.
#pragma once

#include "pg/server.hpp"
#include "table/definition/definition.hpp"
#include "table/definition/belongings.hpp"

namespace trickle::table {

/// The columns of a table for the query's result. Raises if it cannot have them.
List *column_definitions(const Query *query);

/// Whether the table's columns can take the query's, one by one. They may have been renamed.
bool has_query_columns(Oid table, const Query *query);

/// The user may have renamed the table's.
enum class Naming { AsInQuery, AsInTable };

/// Keeps the table's first columns for as long as their names are the query's, gives them its types, and replaces the
/// rest. If anything changes, the table counts as not filled, and so may those that are built on it. The
/// caller adds the checks once it is. Frozen rows keep their values, or it raises unless that loss is confirmed.
Checks fit_columns(const Definition &definition, const Query *query, Naming naming, bool is_confirmed = false);
/// Whether that would change nothing.
bool has_same_columns(Oid table, const Query *query, Naming naming);
/// The columns that it would leave the table with, by number. Null stands for one that is dropped.
pg::Vector<ColumnDef *> fitted_columns(Oid table, const Query *query, Naming naming);

} // namespace trickle::table
