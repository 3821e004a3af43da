#include "table/refresh/review.hpp"

#include "engine/joins/render.hpp"
#include "pg/fence.hpp"
#include "pg/session/snapshots.hpp"
#include "table/refresh/storage.hpp"
#include "table/refresh/shared.hpp"
#include "feed/capture/pending.hpp"
#include "feed/buffers/buffer.hpp"
#include "pg/session/locks.hpp"

namespace trickle::table {

namespace {

/// A refresh that takes less for each row of the sources is over a hundred times quicker than a rebuild would be.
constexpr double min_microseconds_per_row = 0.002;
/// From here on, it looks again each time that the number of refreshes has doubled.
constexpr int64 first_repeat = 16;

bool is_due(const Compiled &compiled, uint64 unreviewed, const Finished &refresh) {
    auto is_held = [](Oid shared) { return pg::is_locked(pg::Lock::Refresh, shared, ExclusiveLock); };
    return std::ranges::any_of(compiled.joinable, is_held) ||
           (unreviewed != 0 &&
            (compiled.circuit().is_tuned || plan::may_be_tuned(compiled.circuit()) || may_share(compiled)) &&
            static_cast<double>(refresh.outcome.microseconds) >= min_microseconds_per_row * source_rows(compiled));
}

/// It is built from the rows that they have now, after what was written to them just now.
void follow_shared(const Compiled &compiled, State &state) {
    state.cursor = feed::current_frontier();
    feed::store_cursor(state.table, *state.cursor);
    move_shared_cursors(compiled, *state.cursor);
}

} // namespace

bool has_written_to_sources(const Compiled &compiled, const Finished &refresh) {
    core::Frontier now = feed::current_frontier();
    return std::ranges::any_of(compiled.partitions, [&](const Partition &partition) {
        return feed::has_backlog(partition.table, refresh.frontier, now);
    });
}

void review_tuning(const Compiled &compiled, State &state, const Finished &refresh) {
    bool is_time = state.refresh_count >= first_repeat && std::has_single_bit(static_cast<uint64>(state.refresh_count));
    uint64 reviewed = is_time ? 0 : state.reviewed_sources;
    if (compiled.is_bypassed || !is_due(compiled, refresh.changed_sources & ~reviewed, refresh) ||
        has_written_to_sources(compiled, refresh))
        return;

    state.reviewed_sources = reviewed | refresh.changed_sources;
    plan::Workload workload = {engine::estimate, refresh.changes};
    compiled.joinable = {};
    run_as_table(compiled.definition, [&] {
        hide_session(compiled);
        pg::attempt_on_data([&] {
            Compiled tuned = compiled;
            State next = state;
            if (!compiled.subscriber)
                offer_stages(compiled);
            if (!retune(tuned, next.tuning, &workload))
                return;
            pg::see_own_writes();
            rebuild_stages(tuned);
            if (!tuned.is_as_planned(state))
                pg::snapshot_too_old("A source has gained or lost a partition during the refresh.");
            next.fingerprint = tuned.fingerprint;
            if (!tuned.shared.empty())
                follow_shared(tuned, next);
            if (!compiled.subscriber)
                record_sources(tuned, next);
            state = next;
        });
    });
    store_state(state);
}

} // namespace trickle::table
