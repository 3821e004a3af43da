// What refreshes have left on record. Write it only under the table's refresh lock.
#pragma once

#include "core/scheduling/cost.hpp"
#include "core/changes/frontier.hpp"
#include "engine/storage/writer.hpp"
#include "table/refresh/partitions.hpp"
#include "feed/identity.hpp"
#include "plan/tuning/tuning.hpp"

namespace trickle::table {

enum class Action { NoData, Differential, Full, Reinitialize };
const char *action_name(Action action);

enum class Initiator { Manual, Scheduler, Writer };

/// The state of the base tables that a stream table's rows belong to.
struct DataSnapshot {
    core::Frontier frontier;
    TimestampTz time;
};

struct State {
    Oid table;
    int64 refresh_count = 0;
    uint64 fingerprint = 0;
    Oid own_file = InvalidOid;
    bool is_polled = false;
    Bitmapset *own_key_columns = nullptr;
    /// Empty before the first refresh.
    std::optional<DataSnapshot> data_snapshot = {};
    std::optional<TimestampTz> last_refresh_at = {};
    const char *last_action = nullptr;
    const char *last_reason = nullptr;
    const char *last_error = nullptr;
    core::RefreshCosts costs = {};
    uint64 partitions_digest = 0;
    bool is_restored = false;
    /// As of the last refresh.
    feed::Identity identity = {};
    std::optional<core::Frontier> cursor = {};
    std::optional<uint64> collation_versions = {};
    /// If it is polled: until then its rows stay right unless a source changes. Empty if that is not known.
    std::optional<TimestampTz> due_at = {};
    plan::Tuning tuning = {};
    /// A bit for each source whose changes the tuning has been checked against.
    uint64 reviewed_sources = 0;

    bool is_asleep_at(TimestampTz time) const { return due_at && time < *due_at; }
};

std::optional<State> find_state(Oid table, Snapshot snapshot = nullptr);
State get_state(Oid table);
void store_state(const State &state);
pg::Vector<Oid> filled_tables();

/// Those of the last refresh. If the list is not that of the state, their capture shows as broken.
Partitions stored_partitions(const State &state);
/// The caller stores the state.
void store_partitions(State &state, const Partitions &partitions);

/// Whether the database has been upgraded since the last refresh, or copied or promoted while the capture of a source
/// has not come along. Losing that in place is an error for the owner to see; in a copy it is expected, and the next
/// refresh rebuilds.
bool has_left_changes_behind(const State &state);

struct Arrangement {
    Oid table;
    int stage;
    Oid relation;
    const char *kind;
    int64 generation;
    int64 latest_refresh = 0;
    int64 rows = 0;
    int64 changes_in = 0;
    int64 deltas_out = 0;
    /// In milliseconds: of its latest refresh, and of all.
    double last_time = 0;
    double total_time = 0;
};

std::optional<Arrangement> find_arrangement(Oid table, int stage);
/// By stage.
pg::Vector<Arrangement> arrangements_of(Oid table);
void store_arrangement(const Arrangement &arrangement);
/// Drops their tables too.
void drop_arrangements(Oid table);
/// Gives `to` those of `from` in place of its own.
void move_arrangements(Oid from, Oid to);

/// What one refresh did.
struct Outcome {
    int64 refresh_id = 0;
    Action action = Action::NoData;
    const char *reason = nullptr;
    int64 changes_read = 0;
    engine::RowCounts rows = {};
    TimestampTz started_at = 0;
    int64 microseconds = 0;
};

int64 next_refresh_id();
Datum duration_datum(const Outcome &outcome);

/// Gives the outcome its id, and enters it in the history and in `state`, which it stores.
/// With `error`, the refresh failed and changed nothing.
void record_outcome(State &state, Outcome &outcome, Initiator initiator, const char *error);

/// Removes the state, arrangements and history of a table that is gone.
void remove_records(Oid table);

} // namespace trickle::table
