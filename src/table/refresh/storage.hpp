// Making the stream table, its arrangements and its subscriptions fit its query.
#pragma once

#include "table/refresh/compiled.hpp"

namespace trickle::table {

/// Whether a fill may take long enough for those who wait on its locks to notice.
bool takes_long(const plan::Circuit &circuit);

/// Subscribes the table to its sources, if its owner may, and guards it. It has to be compiled again afterwards.
void subscribe_to_sources(const Compiled &compiled);

/// Ends its subscriptions to tables that it no longer reads.
void leave_old_sources(const Compiled &compiled);

/// Drops the indexes that were made for a key that the table no longer has. Its new rows might violate them.
void drop_old_key(const Compiled &compiled, State &state);
/// Gives the table the index by which its rows are found, unless it has it.
void add_key(const Compiled &compiled, State &state);

/// Replaces the arrangements of a table whose rows are those of the active snapshot, and stay so.
void rebuild_stages(const Compiled &compiled);

/// Replaces all the table's arrangements, and makes its rows those of its query, under the active snapshot.
pg::Vector<engine::StageActivity> reinitialize(Compiled &compiled, State &state);

/// Analyzes the stream table or one of its arrangements, unless a vacuum is at work on it. A failure is a warning.
void analyze(const Definition &definition, Oid relation);

} // namespace trickle::table
