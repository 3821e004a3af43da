#include "core/scheduling/cost.hpp"

#include <algorithm>

namespace trickle::core {

namespace {

/// FULL reads every source row, so it cannot win on a small share of them, whatever one slow refresh suggested.
constexpr double min_changed_share = 0.05;

void blend(double &average, double sample) {
    average = average == 0 ? sample : (average + sample) / 2;
}

} // namespace

void RefreshCosts::record_differential(std::int64_t changes, double milliseconds) noexcept {
    if (changes >= min_rows)
        blend(differential_ms_per_change, milliseconds / static_cast<double>(changes));
}

void RefreshCosts::record_full(double source_rows, double milliseconds) noexcept {
    if (source_rows >= min_rows)
        blend(full_ms_per_source_row, milliseconds / source_rows);
}

void RefreshCosts::record_excess(Change change, double milliseconds, std::int64_t rows_written) noexcept {
    constexpr double least_ratio = 1.3;
    double full = full_ms_per_source_row * change.source_rows;
    if (change.rows == 0 || full == 0)
        return;
    if (milliseconds > std::max(min_excess_ms, least_ratio * full) &&
        static_cast<double>(rows_written) < change.source_rows * min_changed_share) {
        excess_ms = excess_ms != 0 && (slow_sources & change.sources) != 0 ? milliseconds - full : -1;
        slow_changes = change.rows;
        slow_sources = change.sources;
    } else if ((change.sources & slow_sources) == slow_sources) {
        excess_ms = 0;
    }
}

bool RefreshCosts::avoids_excess(Change change) noexcept {
    // Trying again then adds a quarter at most.
    constexpr double allowance = 0.25;
    if (excess_ms <= 0 || (change.sources & slow_sources) != slow_sources || 2 * change.rows < slow_changes)
        return false;
    excess_ms -= allowance * full_ms_per_source_row * change.source_rows;
    excess_ms = excess_ms > 0 ? excess_ms : -1;
    return true;
}

bool RefreshCosts::full_is_cheaper(std::int64_t changes, double source_rows) const noexcept {
    auto changed = static_cast<double>(changes);
    if (changes < min_rows || changed < source_rows * min_changed_share || full_ms_per_source_row == 0)
        return false;
    return full_ms_per_source_row * source_rows < differential_ms_per_change * changed;
}

} // namespace trickle::core
