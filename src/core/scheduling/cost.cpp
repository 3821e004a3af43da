#include "core/scheduling/cost.hpp"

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

bool RefreshCosts::full_is_cheaper(std::int64_t changes, double source_rows) const noexcept {
    auto changed = static_cast<double>(changes);
    if (changes < min_rows || changed < source_rows * min_changed_share || full_ms_per_source_row == 0)
        return false;
    return full_ms_per_source_row * source_rows < differential_ms_per_change * changed;
}

} // namespace trickle::core
