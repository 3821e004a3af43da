#pragma once

#include <cstdint>

namespace trickle::core {

/// What a table's refreshes have been measured to cost, and the choice that follows from it.
struct RefreshCosts {
    /// Zero until measured.
    double differential_ms_per_change = 0;
    double full_ms_per_source_row = 0;

    void record_differential(std::int64_t changes, double milliseconds) noexcept;
    void record_full(double source_rows, double milliseconds) noexcept;
    bool full_is_cheaper(std::int64_t changes, double source_rows) const noexcept;

    /// Below this many rows fixed overheads swamp a measurement, and either path is quick.
    static constexpr std::int64_t min_rows = 1000;
};

} // namespace trickle::core
