// Making the stream table, its arrangements and its subscriptions fit its query.
#pragma once

#include "table/compiled.hpp"

namespace trickle::table {

/// The columns of a table or a view for the query's result. Raises if it cannot have them.
List *column_definitions(const Query *query);

/// Whether the table's columns can take the query's, one by one. They may have been renamed, but not after each other.
bool has_query_columns(Oid table, const Query *query);

/// Keeps the table's first columns for as long as they match the query's, and replaces the rest.
void fit_columns(Oid table, const Query *query);

/// Subscribes the table to its sources, if its owner may. This changes its fingerprint.
void subscribe_to_sources(const Compiled &compiled);

/// Ends its subscriptions to tables that it no longer reads.
void leave_old_sources(const Compiled &compiled);

/// Drops the indexes that were made for a key that the table no longer has. Its new rows might violate them.
void drop_old_key(const Compiled &compiled, State &state);
/// Gives the table the index by which its rows are found, unless it has it.
void add_key(const Compiled &compiled, State &state);

/// Replaces all the table's arrangements, and makes its rows those of its query, under the active snapshot.
pg::Vector<engine::StageActivity> reinitialize(Compiled &compiled, State &state);

/// Analyzes the stream table or one of its arrangements, unless a vacuum is at work on it. A failure is a warning.
void analyze(const Definition &definition, Oid relation);

} // namespace trickle::table
