#pragma once

#include <cstdint>

namespace trickle::core {

/// What a table's refreshes have been measured to cost, and the choice that follows from it.
struct RefreshCosts {
    /// Zero until measured.
    double differential_ms_per_change = 0;
    double full_ms_per_source_row = 0;
    /// Following even a few changes can take longer than FULL, as in a join that no index serves. This is by how much
    /// the last such refresh did, less what has been made up for since. It is negative after the first, which may have
    /// been a stall.
    double excess_ms = 0;
    /// Of that refresh: its changes, and a bit for each source that had any.
    std::int64_t slow_changes = 0;
    std::uint64_t slow_sources = 0;

    struct Change {
        std::int64_t rows;
        std::uint64_t sources;
        double source_rows;
    };
    /// For each differential refresh. The rows that it wrote, FULL would have had to write too.
    void record_excess(Change change, double milliseconds, std::int64_t rows_written) noexcept;
    /// Whether to take FULL for that reason. Now and then it says no, so that an index that has come is noticed.
    bool avoids_excess(Change change) noexcept;

    void record_differential(std::int64_t changes, double milliseconds) noexcept;
    void record_full(double source_rows, double milliseconds) noexcept;
    bool full_is_cheaper(std::int64_t changes, double source_rows) const noexcept;

    /// Below this many rows fixed overheads swamp a measurement, and either path is quick.
    static constexpr std::int64_t min_rows = 1000;
    static constexpr double min_excess_ms = 50;
};

} // namespace trickle::core
