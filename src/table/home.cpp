#include "table/home.hpp"

#include "feed/setup.hpp"

namespace trickle::table {

uint64 current_home() {
    return uint64{MyDatabaseId} << 32 | GetWALInsertionTimeLine();
}

bool has_left_changes_behind(const State &state) {
    // A standby has no timeline of its own yet.
    if (RecoveryInProgress() || state.home == current_home())
        return false;
    return std::ranges::any_of(state.parts, [](const Part &part) {
        std::optional<feed::Source> source = feed::find_source(part.table);
        return source && pg::exists(part.table) && !feed::is_working(*source);
    });
}

} // namespace trickle::table
