#include "table/refresh/review.hpp"

#include "engine/joins/render.hpp"
#include "pg/fence.hpp"
#include "pg/session/snapshots.hpp"
#include "table/refresh/storage.hpp"

namespace trickle::table {

namespace {

/// A refresh that takes less for each row of the sources is over a hundred times quicker than a rebuild would be.
constexpr double min_microseconds_per_row = 0.002;
/// From here on, it looks again each time that the number of refreshes has doubled.
constexpr int64 first_repeat = 16;

} // namespace

void review_tuning(const Compiled &compiled, State &state, const Finished &refresh) {
    bool is_time = state.refresh_count >= first_repeat && std::has_single_bit(static_cast<uint64>(state.refresh_count));
    uint64 reviewed = is_time ? 0 : state.reviewed_sources;
    if ((refresh.changed_sources & ~reviewed) == 0 || compiled.is_bypassed ||
        (!compiled.circuit().is_tuned && !plan::may_be_tuned(compiled.circuit())) ||
        static_cast<double>(refresh.outcome.microseconds) < min_microseconds_per_row * source_rows(compiled))
        return;

    state.reviewed_sources = reviewed | refresh.changed_sources;
    plan::Workload workload = {engine::estimate, refresh.changes};
    run_as_table(compiled.definition, [&] {
        hide_session_settings(compiled);
        pg::attempt_on_data([&] {
            Compiled tuned = compiled;
            plan::Tuning tuning = state.tuning;
            if (!retune(tuned, tuning, &workload))
                return;
            pg::see_own_writes();
            rebuild_stages(tuned);
            if (!tuned.is_as_planned(state))
                pg::snapshot_too_old("A source has gained or lost a partition during the refresh.");
            state.tuning = tuning;
            state.fingerprint = tuned.fingerprint;
        });
    });
    store_state(state);
}

} // namespace trickle::table
