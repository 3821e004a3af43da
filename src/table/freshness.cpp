#include "table/freshness.hpp"

#include "table/compiled.hpp"

namespace trickle::table {

namespace {

bool add_if_behind(Oid table, const core::Frontier &commits, pg::Vector<Oid> &seen, pg::Vector<Oid> &behind) {
    check_stack_depth();
    if (seen.contains(table))
        return behind.contains(table);
    seen.push_back(table);
    State state = get_state(table);
    if (state.moment && state.moment->frontier.sees_all_of(commits))
        return false;

    const Compiled &compiled = compile(table);
    bool is_behind = !compiled.is_as_last_refreshed(state) || compiled.circuit().is_polled();
    // Upstream first: what it wrote while catching up is then in its feed, where the next loop finds it.
    for (Oid upstream : compiled.upstream)
        is_behind |= add_if_behind(upstream, commits, seen, behind);
    core::Frontier cursor = feed::find_cursor(table).value_or(core::Frontier{});
    for (const Part &part : compiled.parts)
        is_behind =
            is_behind || feed::has_backlog(part.table, cursor,
                                           compiled.upstream.contains(part.table) ? feed::latest_frontier() : commits);
    if (is_behind)
        behind.push_back(table);
    return is_behind;
}

/// When the oldest change was made that the table does not show. DT_NOEND if there is none, and DT_NOBEGIN
/// if a lock hides it.
TimestampTz stale_since(Oid table, int64 max_batches, pg::Vector<Oid> &seen) {
    check_stack_depth();
    std::optional<State> state = seen.contains(table) ? std::nullopt : find_state(table);
    if (!state || !state->moment)
        return DT_NOEND;
    seen.push_back(table);
    TimestampTz refreshed = state->moment->time, since = state->is_polled ? refreshed : DT_NOEND;
    core::Frontier cursor = feed::find_cursor(table).value_or(core::Frontier{});
    for (const feed::Subscription &subscription : feed::subscriptions_of(table)) {
        if (feed::is_buffer_locked(subscription.source))
            return DT_NOBEGIN;
        std::optional<feed::Backlog> backlog =
            feed::measure_backlog(subscription.source, cursor, feed::latest_frontier(), max_batches);
        since = std::min({since, backlog ? backlog->oldest.value_or(DT_NOEND) : refreshed,
                          stale_since(subscription.source, max_batches, seen)});
    }
    // A change may be written long before its transaction commits.
    return TIMESTAMP_IS_NOBEGIN(since) ? since : std::max(since, refreshed);
}

} // namespace

pg::Vector<Oid> tables_behind(Oid table, const core::Frontier &commits) {
    pg::Vector<Oid> seen, behind;
    add_if_behind(table, commits, seen, behind);
    return behind;
}

} // namespace trickle::table

/// A rough answer goes by the first batch that waits in each source, and so costs the same whatever the backlog.
TRICKLE_SQL_FUNCTION(trickle_lag_of) {
    trickle::pg::Vector<Oid> seen;
    TimestampTz since = trickle::table::stale_since(PG_GETARG_OID(0), PG_GETARG_BOOL(1) ? 1 : INT64_MAX, seen);
    if (TIMESTAMP_IS_NOBEGIN(since))
        PG_RETURN_NULL();
    TimestampTz now = GetCurrentTimestamp();
    return DirectFunctionCall2(timestamp_mi, TimestampTzGetDatum(now), TimestampTzGetDatum(std::min(since, now)));
}
