// Moving a rollup's boundary.
//
// Each refresh begins with that. It settles the rows that have frozen since the last one, and the circuit then writes
// only those that are still live. Nearly always no change that counts is waiting for such a row, and it just stays. If
// one is, the query is evaluated for that range of keys, over the sources as they were then.
//
// The circuit itself is confined to the keys from an earlier cut on. Now and then that is moved up to the boundary, and
// the stages are rebuilt, which releases their state for the frozen rows.
#pragma once

#include "feed/buffers/dates.hpp"
#include "table/refresh/finalize.hpp"

namespace trickle::table {

/// Gives a table whose definition has a new condition its record. With `keeps_rows`, those that meet the condition are
/// up to date, and freeze as they are. Else the next refresh computes them.
void start_freezing(const Definition &definition, bool keeps_rows);
/// For a restored table, whose record has only what the dump carried.
void resume_freezing(const Definition &definition);

struct Settled {
    bool has_moved = false;
    /// What it has written, if anything. The caller releases it.
    engine::Delta *change = nullptr;
    engine::RowCounts rows = {};
    feed::Period period = {};
};

/// Within run_as_table(), under the table's locks and the snapshot of the frontier, which shows all that was committed
/// up to that time.
Settled freeze(Compiled &compiled, State &state, TimestampTz time, const core::Frontier &frontier,
               bool is_refresh = true);

/// Where the boundary is for a read under the active snapshot. It is before all keys if the table has not been filled.
plan::Cut boundary_for_reader(Oid table, const Horizon &horizon, Node *floor);
/// Returns that, and adds to `into` what freeze() would write. It writes nothing.
plan::Cut preview_freezing(const Compiled &compiled, const State &state, const core::Frontier &frontier,
                           engine::Delta &into);

/// Freezes outside a refresh, before something that cannot be undone. Then it runs `work`, if any, with the same locks
/// and snapshot, and that may write to frozen rows. Returns false if it could not go up to the present.
using HistoryWork = engine::RowCounts (*)(Compiled &compiled, void *argument);
bool close_history(Oid table, HistoryWork work = nullptr, void *argument = nullptr);
/// The same for a table that has been filled. It turns a failure into a warning.
bool try_to_close_history(Oid table);

/// After finalize(). Returns whether it has rebuilt the stages, so that `compiled` is stale.
bool release_frozen_state(const Compiled &compiled, State &state);

/// When it is worth looking whether the boundary has moved. Empty if the table is no rollup.
std::optional<TimestampTz> next_freeze(Oid table);

/// Whether a rollup is built on the table, at any distance.
bool feeds_rollup(Oid table);
/// Tells those when the changes were committed that the table has just taken in. An empty period stands for now.
void date_changes(Oid table, feed::Period period);
/// That period for a refresh, from the state before it.
feed::Period origin_of(const Compiled &compiled, const State &state, const Finished &refresh);

} // namespace trickle::table
