// A stream table's log of output deltas. Its head is written under the table's refresh lock.
#pragma once

#include "table/refresh/finalize.hpp"

namespace trickle::table {

/// A place in the log: a batch's token, and the rows and bytes of all batches through it.
struct LogPosition {
    int64 token = 0;
    int64 rows = 0;
    int64 bytes = 0;
};

struct OutputLog {
    static constexpr int64 default_hard_bytes = int64{1024} * 1024 * 1024;

    Oid table;
    /// Invalid while it has no consumer.
    Oid delta_relation = InvalidOid;
    pg::Vector<int> identity_columns = {};
    LogPosition head = {};
    int64 advisory_bytes = default_hard_bytes / 2;
    int64 hard_bytes = default_hard_bytes;
};

/// An empty one if the table has never had a consumer or a limit.
OutputLog get_log(Oid table, Snapshot snapshot = nullptr);
void store_log(const OutputLog &log);

struct OutputBatch {
    Oid table;
    LogPosition end;
    int64 refresh_id;
    int64 graph_refresh_id;
    bool is_exact;
    engine::RowCounts rows;
    int64 chunks;
    Datum boundary_digest;
    TimestampTz created_at;
};

std::optional<OutputBatch> find_batch(Oid table, int64 token, Snapshot snapshot = nullptr);

struct WantedBatch {
    int64 token;
    /// The bytes that are left below the hard limit.
    int64 room;
};

/// The batch for which the coming refresh is to write its rows. Empty if nobody would read them.
/// Raises if the log is at its hard limit.
std::optional<WantedBatch> next_wanted_batch(const Definition &definition);

/// The finalizer's part: adds the refresh's batch, if the table has consumers. Raises past the hard limit.
void append_batch(const Definition &definition, Finished &refresh);

/// Removes the batches that no consumer needs. It leaves them for later rather than wait.
void trim_log(Oid table);
/// Removes all its batches and its delta relation.
void close_log(Oid table);
void forget_log(Oid table);

} // namespace trickle::table
