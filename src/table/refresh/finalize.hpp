#pragma once

#include "table/refresh/compiled.hpp"

namespace trickle::table {

struct Finished;

/// A refresh of several tables together, on the caller's terms.
class Graph {
  public:
    std::span<const Oid> roots;
    bool forbids_full = false;
    int64 id = 0;
    Datum boundary_digest = 0;

    /// With the members locked, and before anything is changed.
    virtual void check(const pg::Vector<Compiled *> &members) = 0;
    /// With the snapshot taken. It sets the id and the digest, and may be called anew.
    virtual void begin(const DataSnapshot &data_snapshot) = 0;
    virtual void report(Oid table, const Finished &refresh) = 0;

  protected:
    ~Graph() = default;
};

/// The rows of an output batch, as written.
struct Payload {
    engine::RowCounts rows;
    int64 chunks = 0;
    int64 bytes = 0;
};

/// A refresh whose rows are written.
struct Finished {
    Outcome outcome;
    /// The changes that it has taken in.
    core::Frontier frontier;
    DataSnapshot data_snapshot;
    /// By stage; empty if nothing ran.
    pg::Vector<engine::StageActivity> activity;
    /// Null outside a graph.
    const Graph *graph;
    /// Its rows are those of the now() that the table had before.
    bool keeps_clock;
    /// Empty if its difference is not known, or not wanted.
    std::optional<Payload> payload;
    std::optional<int64> batch_token;
    pg::Vector<PartitionChanges::Read> read;
    uint64 changed_sources;
    pg::Vector<plan::Workload::Change> changes;
    /// As in State.
    std::optional<TimestampTz> due_at;
    /// Only for a shared arrangement, which has no query to fall back on: its stages have failed, and nothing is
    /// written.
    bool has_failed;
    /// Whether all that it has taken in were captured changes, whose times are known.
    bool is_dated;
    /// Only for a rollup: whether its boundary has moved, and what was written below that.
    bool has_frozen;
    engine::RowCounts frozen_rows;
};

/// The one end of every refresh, in its transaction. Completes the outcome.
void finalize(const Compiled &compiled, State &state, Finished &refresh, Initiator initiator);
/// The part of that which a shared arrangement needs.
void finalize_shared(const Compiled &compiled, State &state, Finished &refresh);
/// Likewise for a change to frozen rows alone. The table's cursor stays.
void finalize_history(const Compiled &compiled, State &state, Outcome &outcome);
/// Stores which tables the table's rows are made from, and leaves all others. The caller stores the state.
void record_sources(const Compiled &compiled, State &state);

/// About how many rows the table's sources hold.
double source_rows(const Compiled &compiled);

/// Ends the subscriptions to tables that it no longer reads, if there may be any.
void tidy_subscriptions(const Compiled &compiled);

} // namespace trickle::table
