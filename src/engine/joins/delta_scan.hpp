// Lets the server's planner and executor read deltas, with true row counts and lookups by hash.
#pragma once

#include "engine/delta.hpp"

namespace trickle::engine {

/// A delta that a query can scan.
struct DeltaInput {
    /// Null while there are no changes.
    Delta *delta = nullptr;
    /// The table that the rows belong to, if any, and its column for each of theirs.
    Oid table = InvalidOid;
    bool with_children = false;
    pg::Vector<int> columns = {};
    /// Its rows have passed the conditions on that table already.
    bool is_prefiltered = false;
    /// In the place of a delta: the value of the parameter whose number is its index, counted from 1.
    const Const *parameter = nullptr;
    /// How much of the delta the table has. That is all, except in a preview.
    enum class Applied { All, None, Some };
    Applied applied = Applied::All;

    bool has_changes() const { return delta && delta->size() > 0; }
    /// The part that it has and the part that it lacks can cancel in the delta.
    bool is_behind() const { return applied == Applied::Some || (applied == Applied::None && has_changes()); }
};

/// Workers take longer to start than fewer changes take to follow.
inline constexpr int64 min_parallel_rows = 10'000;

void install_delta_scans();

/// What carries the deltas to the planner and the executor. Queries name them by index.
ParamListInfo delta_parameters(const pg::Vector<DeltaInput> *inputs);

/// Lets parallel workers read the deltas too. Returns the segments that hold them, to be detached afterwards.
pg::Vector<dsm_segment *> share_deltas(const pg::Vector<DeltaInput> &inputs, ParamListInfo parameters);

/// A range table entry whose rows are the weight and the row of each change.
RangeTblEntry *delta_entry(const pg::Vector<DeltaInput> &inputs, int index);

/// A query for its rows, without their weights.
Query *rows_in(const pg::Vector<DeltaInput> &inputs, int index);

/// Says that a UNION ALL of a table and then its delta, which has the same columns, may use the table's statistics.
void mark_as_old_state(RangeTblEntry *subquery, int index);

} // namespace trickle::engine
