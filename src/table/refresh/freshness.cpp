#include "table/refresh/freshness.hpp"

#include "table/refresh/compiled.hpp"
#include "feed/consumers/cleanup.hpp"
#include "feed/capture/setup.hpp"
#include "feed/wal/slot.hpp"
#include "feed/wal/drain.hpp"
#include "feed/capture/capture.hpp"
#include "feed/capture/pending.hpp"
#include "table/refresh/upstream.hpp"
#include "pg/fence.hpp"
#include "table/rollups/partitioning.hpp"

namespace trickle::table {

namespace {

bool add_if_behind(Oid table, const core::Frontier &commits, pg::Vector<Oid> &seen, pg::Vector<Oid> &behind) {
    check_stack_depth();
    if (seen.contains(table))
        return behind.contains(table);
    seen.push_back(table);
    State state = get_state(table);
    bool shows_commits = state.data_snapshot && state.data_snapshot->frontier.sees_all_of(commits);
    // This transaction's own DDL is in no snapshot.
    if (shows_commits && !TransactionIdIsValid(GetTopTransactionIdIfAny()))
        return false;

    const Compiled &compiled = compile(table);
    bool is_behind = !compiled.is_as_last_refreshed(state) ||
                     (!shows_commits && compiled.circuit().is_polled() && !state.is_asleep_at(GetCurrentTimestamp()));
    // Upstream first: what it wrote while catching up is then in its feed, where the next loop finds it.
    for (Oid upstream : compiled.upstream)
        is_behind |= add_if_behind(upstream, commits, seen, behind);
    core::Frontier cursor = feed::find_cursor(table).value_or(core::Frontier{});
    for (const Partition &partition : shows_commits ? Partitions() : compiled.partitions)
        is_behind = is_behind || feed::has_backlog(partition.table, cursor,
                                                   compiled.upstream.contains(stream_table_of(partition.table))
                                                       ? feed::latest_frontier()
                                                       : commits,
                                                   compiled.routed_consumer());
    if (is_behind)
        behind.push_back(table);
    return is_behind;
}

/// Why changes to the source may be missing from the table for good; null if none can be. It plans nothing.
const char *break_in(const feed::Subscription &subscription, const Partitions &partitions) {
    Oid source = subscription.source;
    if (!pg::exists(source) || std::ranges::count(partitions, source, &Partition::table) == 0 ||
        feed::is_buffer_locked(source))
        return nullptr;
    bool is_captured = feed::capture_stamp(source) != 0;
    std::optional<core::Frontier> cursor = feed::live_cursor(subscription);
    std::optional<feed::Source> captured = feed::find_source(source);
    std::optional<feed::Backlog> backlog =
        cursor && is_captured ? feed::measure_backlog(source, *cursor, feed::latest_frontier(), 1) : std::nullopt;
    if (!is_captured || (backlog && backlog->is_interrupted) || (!cursor && feed::precedes_capture(subscription)))
        return psprintf("the capture of %s was interrupted, as by DISABLE TRIGGER; its next refresh rebuilds it",
                        pg::qualified_name(source));
    if (!backlog ||
        (captured && captured->method == feed::Method::Wal && !RecoveryInProgress() && !feed::is_working(*captured)))
        return "changes to a source have been lost, so it has to be rebuilt";
    if (captured && captured->method == feed::Method::Wal && !RecoveryInProgress() && !feed::is_slot_read() &&
        !feed::decoder.status().is_served)
        return "no decoder is reading the replication slot";
    return nullptr;
}

/// Its source, or the stream table that this is a partition of.
Oid upstream_of(const feed::Subscription &subscription) {
    Oid table = stream_table_of(subscription.source);
    return OidIsValid(table) ? table : subscription.source;
}

const char *first_break(Oid table, pg::Vector<Oid> &seen) {
    check_stack_depth();
    seen.push_back(table);
    State state = get_state(table);
    Partitions partitions = stored_partitions(state);
    for (const feed::Subscription &subscription :
         state.data_snapshot ? feed::subscriptions_of(table) : pg::Vector<feed::Subscription>())
        if (const char *reason = break_in(subscription, partitions))
            return reason;
        else if (Oid upstream = upstream_of(subscription);
                 find_state(upstream) && !seen.contains(upstream) && first_break(upstream, seen))
            return "a stream table that it is built on cannot be refreshed";
    return nullptr;
}

/// A rewrite, or a TRUNCATE while the triggers are off, changes rows and captures nothing.
bool was_rewritten(Oid source, const Partitions &partitions) {
    const Partition *partition = std::ranges::find(partitions, source, &Partition::table);
    HeapTuple row = partition == partitions.end() ? nullptr : SearchSysCacheCopy1(RELOID, source);
    return row && pg::form_of<FormData_pg_class>(row).relfilenode != partition->file;
}

/// When the oldest change was made that the table does not show. DT_NOEND if there is none, and DT_NOBEGIN
/// if a lock hides it.
TimestampTz stale_since(Oid table, int64 max_batches, pg::Vector<Oid> &seen) {
    check_stack_depth();
    std::optional<State> state = seen.contains(table) ? std::nullopt : find_state(table);
    if (!state || !state->data_snapshot)
        return DT_NOEND;
    seen.push_back(table);
    TimestampTz refreshed = state->data_snapshot->time, since = state->fingerprint == 0 ? refreshed
                                                                : state->is_polled ? state->due_at.value_or(refreshed)
                                                                                   : DT_NOEND;
    core::Frontier cursor = feed::find_cursor(table).value_or(core::Frontier{});
    Partitions partitions = stored_partitions(*state);
    for (const feed::Subscription &subscription : feed::subscriptions_of(table)) {
        if (feed::is_buffer_locked(subscription.source))
            return DT_NOBEGIN;
        std::optional<feed::Backlog> backlog = feed::measure_backlog(
            subscription.source, feed::place_in(subscription, cursor), feed::latest_frontier(), max_batches);
        bool is_known =
            backlog && !break_in(subscription, partitions) && !was_rewritten(subscription.source, partitions);
        since = std::min({since, is_known ? backlog->oldest.value_or(DT_NOEND) : refreshed,
                          stale_since(upstream_of(subscription), max_batches, seen)});
    }
    // A change may be written long before its transaction commits.
    return TIMESTAMP_IS_NOBEGIN(since) ? since : std::max(since, refreshed);
}

} // namespace

const char *break_in_feed(Oid table) {
    pg::Vector<Oid> seen;
    return first_break(table, seen);
}

bool lacks_own_writes(Oid table) {
    if (!TransactionIdIsValid(GetTopTransactionIdIfAny()))
        return false;
    core::Frontier now = feed::present_frontier();
    auto lacks = [&](const Compiled *compiled) {
        core::Frontier cursor = feed::find_cursor(compiled->definition.table).value_or(core::Frontier{}), shown = now;
        shown.own_flush = cursor.own_xid == now.own_xid ? cursor.own_flush : 0;
        auto is_written = [](Oid relation) { return CheckRelationOidLockedByMe(relation, RowExclusiveLock, true); };
        // What a query reads unseen may have been written to.
        if (compiled->circuit().recompute_stage() && compiled->circuit().is_polled() && cursor.own_xid != now.own_xid)
            return true;
        return std::ranges::any_of(compiled->partitions, [&](const Partition &partition) {
            bool is_decoded = feed::find_source(partition.table).value_or(feed::Source{}).method == feed::Method::Wal;
            return is_decoded ? feed::has_written(partition.table)
                              : is_written(partition.table) && feed::has_backlog(partition.table, shown, now);
        });
    };
    bool found = false;
    // It keeps no lock that a refresh might wait for.
    if (ErrorData *error = pg::peek([&] { found = std::ranges::any_of(closure_of({&table, 1}), lacks); }))
        ReThrowError(error);
    return found;
}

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
