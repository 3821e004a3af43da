// Planning and running query trees under the active snapshot.
#pragma once

#include "engine/joins/delta_scan.hpp"

namespace trickle::engine {

/// What tools such as auto_explain show as the query's text.
inline constexpr const char *refresh_text = "(stream table refresh)";

/// Options for the planner, beside the server's own: that all stream tables show their stored rows, or none does.
/// The first holds for all that is planned here, unless the second is asked for.
inline constexpr int reads_stored_rows = 1 << 29, reads_fresh_rows = 1 << 30;

PlannedStmt *plan_whole(const Query *query, int options, const char *text = refresh_text);
void run_plan(PlannedStmt *plan, RowSink sink, const char *text = refresh_text);

/// `sink` runs in a memory context that is reset after each row, and in parallel mode if `allow_parallel`.
void run_whole(const Query *query, bool allow_parallel, RowSink sink, const char *text = refresh_text);

/// For a query that scans deltas. With `by_index`, it scans no table that it could look up.
PlannedStmt *plan_with_deltas(Query *query, const pg::Vector<DeltaInput> &inputs, bool by_index = false);
void run_with_deltas(PlannedStmt *plan, const pg::Vector<DeltaInput> &inputs, RowSink sink);

/// Passes the row of each tuple of a table to `sink`, without its dropped columns.
void scan_table(Oid table, RowSink sink, std::optional<std::span<const int>> columns = std::nullopt);
/// The query that does so. It checks no privilege and no policy.
Query *table_query(Oid table, std::optional<std::span<const int>> columns = std::nullopt);

/// Plans for one query that differ in the sizes of the deltas and tables that they were made for.
class PlanCache {
  public:
    /// Rows or pages of each thing that matters. Negative ones must match exactly, the rest roughly.
    /// A plan for a few rows can stand in for one with none, but not the reverse.
    using Sizes = pg::Vector<int64>;

    PlannedStmt *find(const Sizes &sizes);
    void add(const Sizes &sizes, const PlannedStmt *plan, MemoryContext parent);

  private:
    struct Entry {
        MemoryContext context;
        Sizes sizes;
        PlannedStmt *plan;
        int64 stand_ins = 0;
    };
    std::array<Entry, 12> entries_ = {};
    std::size_t next_victim_ = 0;
};

} // namespace trickle::engine
