#include "table/refresh/state.hpp"

#include "feed/source.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/catalog/sequence.hpp"
#include "feed/capture/setup.hpp"

namespace trickle::table {

namespace {

constexpr int history_length = 100;
constexpr const char *initiator_names[] = {"MANUAL", "SCHEDULER", "WRITER"};

struct HistoryEntry {
    Oid table;
    int32 slot;
    int64 refresh_id;
    TimestampTz started_at;
    Datum duration;
    Initiator initiator;
    const char *reason;
    const char *error;
    /// The rest is only for a refresh that has succeeded.
    const char *action = nullptr;
    std::optional<int64> changes_read = {};
    std::optional<int64> rows_inserted = {};
    std::optional<int64> rows_deleted = {};
};

void bind_data_snapshot(pg::Columns &column, std::optional<DataSnapshot> &data_snapshot) {
    std::optional<core::Frontier> frontier = data_snapshot ? std::optional(data_snapshot->frontier) : std::nullopt;
    TimestampTz time = data_snapshot ? data_snapshot->time : 0;
    column("data_snapshot", frontier);
    column.null_if_empty("data_timestamp", time, TIMESTAMPTZOID);
    data_snapshot = frontier ? std::optional(DataSnapshot{*frontier, time}) : std::nullopt;
}

const pg::Catalog<State> states("state", [](State &row, pg::Columns &column) {
    column("stream_table", row.table);
    column("refresh_count", row.refresh_count);
    column("fingerprint", row.fingerprint);
    column("own_file", row.own_file);
    column("is_polled", row.is_polled);
    column("own_key_columns", row.own_key_columns);
    bind_data_snapshot(column, row.data_snapshot);
    column("last_refresh_at", row.last_refresh_at, TIMESTAMPTZOID);
    column("last_action", row.last_action);
    column("last_reason", row.last_reason);
    column("last_error", row.last_error);
    column("differential_ms_per_change", row.costs.differential_ms_per_change);
    column("full_ms_per_source_row", row.costs.full_ms_per_source_row);
    column("is_restored", row.is_restored);
    column("cursor", row.cursor);
    column("collation_versions", row.collation_versions);
    row.identity.bind(column);
    column("due_at", row.due_at, TIMESTAMPTZOID);
    column("excess_ms", row.costs.excess_ms);
    column("slow_changes", row.costs.slow_changes);
    column("slow_sources", row.costs.slow_sources);
    column("tuning_choices", row.tuning.choices);
    column("costly_tables", row.tuning.costly_tables);
    column("reviewed_sources", row.reviewed_sources);
    column("partitions_digest", row.partitions_digest);
});

struct PartitionList {
    Oid table;
    Partitions partitions;
};

const pg::Catalog<PartitionList> partition_lists("partition_list", [](PartitionList &row, pg::Columns &column) {
    column("stream_table", row.table);
    column.packed("partitions", row.partitions);
});

const pg::Catalog<Arrangement> arrangements("arrangement", [](Arrangement &row, pg::Columns &column) {
    column("stream_table", row.table);
    // Users count stages from 1.
    column("stage", ++row.stage);
    row.stage--;
    column("relation", row.relation);
    column("kind", row.kind);
    column("generation", row.generation);
    column("latest_refresh_id", row.latest_refresh);
    column("row_count", row.rows);
    column("changes_in", row.changes_in);
    column("deltas_out", row.deltas_out);
    column("last_time", row.last_time);
    column("total_time", row.total_time);
});

const pg::Catalog<HistoryEntry> history("history", [](HistoryEntry &row, pg::Columns &column) {
    column("stream_table", row.table);
    column("slot", row.slot);
    column("refresh_id", row.refresh_id);
    column("started_at", row.started_at, TIMESTAMPTZOID);
    column("duration", row.duration, INTERVALOID);
    column("initiated_by", row.initiator, initiator_names);
    column("action", row.action);
    column("reason", row.reason);
    column("changes_read", row.changes_read);
    column("rows_inserted", row.rows_inserted);
    column("rows_deleted", row.rows_deleted);
    column("error", row.error);
});

} // namespace

const char *action_name(Action action) {
    constexpr const char *names[] = {"NO_DATA", "DIFFERENTIAL", "FULL", "REINITIALIZE"};
    return names[static_cast<int>(action)];
}

std::optional<State> find_state(Oid table, Snapshot snapshot) {
    return states.find({table}, snapshot);
}

State get_state(Oid table) {
    return find_state(table).value_or(State{table});
}

void store_state(const State &state) {
    states.put(state);
}

pg::Vector<Oid> filled_tables() {
    pg::Vector<Oid> tables;
    for (const State &state : states.select({}))
        if (state.data_snapshot)
            tables.push_back(state.table);
    return tables;
}

Partitions stored_partitions(const State &state) {
    Partitions partitions = partition_lists.find({state.table}).value_or(PartitionList{}).partitions;
    if (state.partitions_digest != 0 && state.partitions_digest != digest_of(partitions))
        for (Partition &partition : partitions)
            partition.capture = 0;
    return partitions;
}

void store_partitions(State &state, const Partitions &partitions) {
    partition_lists.put({state.table, partitions});
    state.partitions_digest = digest_of(partitions);
}

bool has_left_changes_behind(const State &state) {
    // A standby has no timeline of its own yet.
    if (RecoveryInProgress())
        return false;
    // What one major version has stored is not for another to go on with.
    if (feed::Identity::Difference differs = state.identity.difference(); !differs.has_moved() || differs.cluster)
        return differs.cluster;
    return std::ranges::any_of(stored_partitions(state), [](const Partition &partition) {
        std::optional<feed::Source> source = feed::find_source(partition.table);
        return source && pg::exists(partition.table) && !feed::is_working(*source);
    });
}

std::optional<Arrangement> find_arrangement(Oid table, int stage) {
    return arrangements.find({table, stage + 1});
}

pg::Vector<Arrangement> arrangements_of(Oid table) {
    pg::Vector<Arrangement> found;
    // One by one, since a scan would visit every version that an old transaction keeps of them.
    while (std::optional<Arrangement> next = find_arrangement(table, found.size()))
        found.push_back(*next);
    return found;
}

void store_arrangement(const Arrangement &arrangement) {
    arrangements.put(arrangement);
}

void move_arrangements(Oid from, Oid to) {
    int64 generation = find_arrangement(to, 0).value_or(Arrangement{}).generation + 1;
    drop_arrangements(to);
    for (Arrangement arrangement : arrangements_of(from)) {
        arrangement.table = to;
        arrangement.relation = arrangement.relation == from ? to : arrangement.relation;
        arrangement.generation = generation;
        store_arrangement(arrangement);
    }
    arrangements.remove({from});
}

void drop_arrangements(Oid table) {
    for (const Arrangement &arrangement : arrangements_of(table))
        if (arrangement.relation != table)
            pg::drop_relation(arrangement.relation);
    arrangements.remove({table});
}

int64 next_refresh_id() {
    return pg::next_in_sequence("refresh_id");
}

Datum duration_datum(const Outcome &outcome) {
    return IntervalPGetDatum(pg::make<Interval>(outcome.microseconds, 0, 0));
}

void record_outcome(State &state, Outcome &outcome, Initiator initiator, const char *error) {
    TimestampTz now = GetCurrentTimestamp();
    outcome.microseconds = now - outcome.started_at;
    outcome.refresh_id = next_refresh_id();
    state.last_error = error;
    HistoryEntry entry{state.table,
                       static_cast<int32>(state.refresh_count++ % history_length),
                       outcome.refresh_id,
                       outcome.started_at,
                       duration_datum(outcome),
                       initiator,
                       outcome.reason,
                       error};
    if (error == nullptr) {
        state.last_refresh_at = now;
        state.last_action = entry.action = action_name(outcome.action);
        state.last_reason = outcome.reason;
        entry.changes_read = outcome.changes_read;
        entry.rows_inserted = outcome.rows.inserted;
        entry.rows_deleted = outcome.rows.deleted;
    }
    store_state(state);
    history.put(entry);
}

void remove_records(Oid table) {
    drop_arrangements(table);
    states.remove({table});
    partition_lists.remove({table});
    history.remove({table});
}

} // namespace trickle::table

/// A rebuild locks the arrangements that it drops until it commits, and a monitor must not wait for that.
TRICKLE_SQL_FUNCTION(trickle_size_unless_locked) {
    Oid relation = PG_GETARG_OID(0);
    if (!ConditionalLockRelationOid(relation, AccessShareLock))
        PG_RETURN_NULL();
    // It takes the same argument, and returns null if the relation is gone.
    Datum size = pg_total_relation_size(fcinfo);
    UnlockRelationOid(relation, AccessShareLock);
    return size;
}
