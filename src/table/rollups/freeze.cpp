#include "table/rollups/freeze.hpp"

#include "feed/capture/capture.hpp"
#include "feed/capture/pending.hpp"
#include "pg/fence.hpp"
#include "pg/session/snapshots.hpp"
#include "plan/dependencies/fingerprint.hpp"
#include "table/definition/columns.hpp"
#include "table/definition/rule.hpp"
#include "table/refresh/freshness.hpp"
#include "table/refresh/refresh.hpp"
#include "table/refresh/storage.hpp"
#include "table/refresh/upstream.hpp"
#include "table/rollups/partitioning.hpp"
#include "table/rollups/rewind.hpp"
#include "table/rollups/target.hpp"
#include "feed/buffers/writers.hpp"

namespace trickle::table {

namespace {

/// For a query that reads the clock: so long after a row has frozen, the query's answer still counts as its value.
constexpr int64 max_clock_error = USECS_PER_HOUR;
/// The stages may hold one frozen row for so many live ones. So each row of the sources is read about as often again.
constexpr int64 live_rows_per_held = 8;

/// Works out what is to change in the rows that freeze. It writes nothing.
class Freezer {
  public:
    Freezer(const Compiled &compiled, Rollup &rollup)
        : compiled_(compiled), rollup_(rollup), scale_(compiled.horizon->scale()),
          pool_(pg::make_context("trickle deltas")) {}

    /// As in a first fill.
    engine::Delta *fill(const plan::Range &range) const;
    /// Null if nothing.
    engine::Delta *settle(const State &state, plan::Cut from, plan::Cut to, TimestampTz time,
                          const core::Frontier &frontier);

    /// When the changes that it has looked at were committed.
    feed::Period period;
    bool is_refresh = false;

  private:
    /// From the stored rows in the ranges, which adjoin, to the query's. Null if the query fails, with that error.
    engine::Delta *difference(const pg::Vector<plan::Range> &ranges, const Timeline *timeline,
                              ErrorData **error = nullptr) const;
    void doubt_if_different(const plan::Range &range);

    const Compiled &compiled_;
    Rollup &rollup_;
    plan::Scale scale_;
    MemoryContext pool_;
};

engine::Delta *Freezer::difference(const pg::Vector<plan::Range> &ranges, const Timeline *timeline,
                                   ErrorData **error) const {
    for (bool is_careful : {false, true}) {
        engine::Delta *change =
            engine::Delta::create(engine::RowShape(compiled_.circuit().root().columns.span()), pool_);
        ErrorData *failure = pg::attempt_on_data([&] {
            for (const plan::Range &range : ranges)
                evaluate_range(
                    compiled_, range, timeline, [&](engine::Row row) { change->add(row, 1); }, is_careful);
            scan_range(compiled_, {ranges[0].from, ranges.back().to}, [&](engine::Row row) { change->add(row, -1); });
        });
        if (failure == nullptr) {
            change->finish();
            return change;
        }
        change->release();
        if (error)
            *error = failure;
    }
    return nullptr;
}

engine::Delta *Freezer::fill(const plan::Range &range) const {
    ErrorData *error = nullptr;
    engine::Delta *change = difference({range}, nullptr, &error);
    if (change == nullptr)
        ReThrowError(error);
    return change;
}

/// Nothing shows that a change was lost if the sources still give what is stored.
void Freezer::doubt_if_different(const plan::Range &range) {
    engine::Delta *change = difference({range}, nullptr);
    if (!change || change->size() > 0)
        rollup_.doubt.add(scale_, range);
    if (change)
        change->release();
}

engine::Delta *Freezer::settle(const State &state, plan::Cut from, plan::Cut to, TimestampTz time,
                               const core::Frontier &frontier) {
    const plan::Circuit &circuit = compiled_.circuit();
    Timeline timeline(compiled_, rollup_, from, to, pool_);
    timeline.read(state, frontier);
    if (is_refresh)
        timeline.count_arrivals(state);
    period = timeline.period;
    if (circuit.follows_only_the_clock())
        timeline.lose(scale_.least(Boundary(*compiled_.horizon, circuit.division.floor).at(time - max_clock_error), to),
                      false);
    else if (circuit.is_polled())
        timeline.lose(to, false);

    if (plan::Range unknown = {timeline.first_change, timeline.first_known};
        scale_.is_before(unknown.from, timeline.first_known))
        timeline.has_lost_changes ? rollup_.doubt.add(scale_, unknown) : doubt_if_different(unknown);
    plan::Cut start = scale_.greatest(timeline.first_change, timeline.first_known), end = start;
    pg::Vector<plan::Range> ranges;
    timeline.steps.push_back(to);
    for (const plan::Cut &step : timeline.steps)
        if (scale_.is_before(end, step))
            ranges.push_back({std::exchange(end, step), step});
    engine::Delta *change = ranges.empty() ? nullptr : difference(ranges, &timeline);
    // A state of the sources that the query fails on would else stop the table for good.
    if (!ranges.empty() && change == nullptr)
        rollup_.doubt.add(scale_, {start, to});
    timeline.finish();
    return change;
}

/// The latest time whose commits a statement's snapshot is sure to show.
TimestampTz time_of_read() {
    return IsolationUsesXactSnapshot() ? GetCurrentTransactionStartTimestamp() : GetCurrentStatementStartTimestamp();
}

int64 rows_in_range(const Compiled &compiled, const plan::Range &range) {
    int64 count = 0;
    scan_range(compiled, range, [&](engine::Row) { count++; });
    return count;
}

/// The time up to which the stream tables that it reads show all commits.
TimestampTz time_shown_upstream(const Compiled &compiled, TimestampTz now) {
    for (Oid upstream : compiled.upstream)
        if (!tables_behind(upstream, feed::committed_frontier(GetActiveSnapshot())).empty())
            now = std::min(now, get_state(upstream).data_snapshot.value_or(DataSnapshot{}).time);
    return now;
}

} // namespace

void start_freezing(const Definition &definition, bool keeps_rows) {
    run_as_table(definition, [&] {
        Rollup rollup = get_rollup(definition.table);
        Horizon horizon = parse_horizon(definition.frozen, NamedColumns::of(definition.table));
        plan::Scale scale = horizon.scale();
        const char *key = expression_text(horizon.key, definition.table);
        StoredCut now = StoredCut::of(scale, Boundary(horizon).at(feed::dated(GetCurrentTimestamp())));
        // There is no telling where the rows in doubt are by another key.
        if (strcmp(rollup.key, key) != 0)
            rollup = {
                .table = definition.table, .key = key, .doubt = {{}, rollup.doubt.is_empty() ? StoredCut() : now}};
        rollup.state_from = now;
        rollup.boundary = keeps_rows ? rollup.state_from : StoredCut{};
        rollup.held_rows = 0;
        rollup.released_at = GetCurrentTimestamp();
        store_rollup(rollup);
    });
    CacheInvalidateRelcacheByRelid(definition.table);
    CommandCounterIncrement();
}

void resume_freezing(const Definition &definition) {
    Rollup rollup = get_rollup(definition.table);
    run_as_table(definition, [&] {
        rollup.key =
            expression_text(parse_horizon(definition.frozen, NamedColumns::of(rollup.table)).key, rollup.table);
    });
    store_rollup(rollup);
}

Settled freeze(Compiled &compiled, State &state, TimestampTz time, const core::Frontier &frontier, bool is_refresh) {
    Oid table = compiled.definition.table;
    // The refresh is about to fail.
    if (!state.cursor || state.fingerprint != compiled.fingerprint)
        if (!has_query_columns(table, stored_query(table)))
            return {};
    Rollup before = get_rollup(table), rollup = before;
    plan::Scale scale = compiled.horizon->scale();
    // A schema that was restored without its rows starts afresh.
    bool is_unfilled = !rollup.boundary.text || (state.is_restored && is_empty(table));
    plan::Cut from = is_unfilled ? plan::Cut{} : rollup.boundary.in(scale), state_from = rollup.state_from.in(scale);
    plan::Cut to = Boundary(*compiled.horizon, compiled.circuit().division.floor).at(feed::dated(time));
    to = scale.greatest(to, scale.greatest(from, state_from));

    Oid own_file = compiled.own_file;
    Freezer freezer(compiled, rollup);
    freezer.is_refresh = is_refresh;
    Settled settled = {scale.is_before(from, to), is_unfilled
                                                      ? freezer.fill({from, to})
                                                      : freezer.settle(state, from, to, feed::dated(time), frontier)};
    settled.period = freezer.period;
    if (settled.change)
        settled.rows = compiled.program.target->write(*settled.change);
    state.own_file += compiled.own_file - own_file;

    if (settled.has_moved) {
        rollup.boundary = StoredCut::of(scale, to);
        rollup.held_rows += rows_in_range(compiled, {scale.greatest(from, state_from), to});
    }
    if (settled.has_moved || rollup.late_inserts != before.late_inserts || rollup.late_deletes != before.late_deletes) {
        rollup.examined = frontier;
        store_rollup(rollup);
    }
    return settled;
}

plan::Cut boundary_for_reader(Oid table, const Horizon &horizon, Node *floor) {
    plan::Cut stored = find_rollup(table, GetActiveSnapshot()).value_or(Rollup{}).boundary.in(horizon.scale());
    return stored.value ? horizon.scale().greatest(stored, Boundary(horizon, floor).at(feed::dated(time_of_read())))
                        : stored;
}

plan::Cut preview_freezing(const Compiled &compiled, const State &state, const core::Frontier &frontier,
                           engine::Delta &into) {
    Rollup rollup = find_rollup(state.table, GetActiveSnapshot()).value_or(Rollup{});
    plan::Scale scale = compiled.horizon->scale();
    plan::Cut from = rollup.boundary.in(scale),
              to = boundary_for_reader(state.table, *compiled.horizon, compiled.circuit().division.floor);
    if (engine::Delta *change =
            scale.is_before(from, to)
                ? Freezer(compiled, rollup).settle(state, from, to, feed::dated(time_of_read()), frontier)
                : nullptr) {
        change->each([&](engine::Row row, int64 weight) { into.add(row, weight); });
        change->release();
    }
    return to;
}

bool close_history(Oid table, HistoryWork work, void *argument) {
    lock_with_upstream(table);
    for (Oid upstream : compile(table).upstream.copy())
        if (Definition definition = get_definition(upstream); !definition.is_external && !definition.is_suspended) {
            Request request{upstream, Upstream::All, Initiator::Writer};
            refresh(request);
        }
    LockRelationOid(table, RowExclusiveLock);
    Compiled &compiled = compile(table);
    State state = get_state(table);
    TimestampTz now = IsolationUsesXactSnapshot() ? GetCurrentTransactionStartTimestamp() : GetCurrentTimestamp();
    Outcome outcome = {.action = Action::Full,
                       .reason = work ? "its history was rewritten" : "rows have frozen",
                       .started_at = GetCurrentTimestamp()};
    pg::push_statement_snapshot();
    for (const Partition &partition : compiled.partitions)
        feed::require_captured(partition.table);
    core::Frontier frontier = feed::current_frontier();
    pg::see_own_writes();
    if (IsolationUsesXactSnapshot()) {
        require_latest_refresh(table);
        require_usable_snapshot(compiled, frontier);
    }
    TimestampTz time = time_shown_upstream(compiled, now);
    Settled settled;
    run_as_table(compiled.definition, [&] {
        pg::check_permissions(compiled.circuit().permissions);
        hide_session(compiled);
        settled = freeze(compiled, state, time, frontier, false);
    });
    if (settled.change)
        settled.change->release();
    outcome.rows = settled.rows;
    if (settled.change && feeds_rollup(table))
        date_changes(table, settled.period);
    if (Oid own_file = compiled.own_file; work) {
        outcome.rows += work(compiled, argument);
        state.own_file += compiled.own_file - own_file;
        if (feeds_rollup(table))
            date_changes(table, {});
    }
    if (!compiled.is_as_planned(state))
        pg::snapshot_too_old("A source has gained or lost a partition meanwhile.");
    if (work || outcome.rows.inserted + outcome.rows.deleted > 0)
        finalize_history(compiled, state, outcome);
    PopActiveSnapshot();
    return time == now;
}

bool try_to_close_history(Oid table) {
    bool is_closed = false;
    if (!get_rollup(table).boundary.text)
        return false;
    if (ErrorData *error = pg::attempt([&] { is_closed = close_history(table); }))
        ereport(
            WARNING, errcode(error->sqlerrcode),
            errmsg("could not settle the frozen rows of stream table \"%s\": %s", get_rel_name(table), error->message),
            errhint("They are kept. After its next refresh, trickle.health() shows whether any are in doubt."));
    return is_closed;
}

bool release_frozen_state(const Compiled &compiled, State &state) {
    Oid table = compiled.definition.table;
    Rollup rollup = get_rollup(table);
    Arrangement own = arrangements_of(table).back();
    // Groups that HAVING rejects have state but no rows.
    bool is_due = rollup.held_rows * live_rows_per_held > own.rows - rollup.held_rows ||
                  GetCurrentTimestamp() - rollup.released_at > USECS_PER_DAY;
    if (!is_due || pg::is_same_text(rollup.boundary.text, rollup.state_from.text) || compiled.is_bypassed)
        return false;

    pg::attempt_on_data([&] {
        rollup.state_from = rollup.boundary;
        rollup.held_rows = 0;
        rollup.released_at = GetCurrentTimestamp();
        store_rollup(rollup);
        CacheInvalidateRelcacheByRelid(table);
        pg::see_own_writes();
        const Compiled &next = compile(table);
        run_as_table(compiled.definition, [&] {
            if (!is_planned_alike(compiled, next))
                ereport(ERROR, errcode(ERRCODE_DATA_EXCEPTION), errmsg("the query has changed during the refresh"));
            hide_session(next);
            own.rows = rows_in_range(next, {rollup.boundary.in(next.horizon->scale())});
            store_arrangement(own);
            rebuild_stages(next);
        });
        if (!next.is_as_planned(state))
            pg::snapshot_too_old("A source has gained or lost a partition during the refresh.");
        state.fingerprint = next.fingerprint;
    });
    store_state(state);
    return true;
}

std::optional<TimestampTz> next_freeze(Oid table) {
    constexpr int64 soonest = 10 * USECS_PER_SEC, latest = 10 * USECS_PER_MINUTE;
    if (!get_definition(table).frozen)
        return std::nullopt;
    const Compiled &compiled = compile_lazily(table);
    TimestampTz now = GetCurrentTimestamp();
    int64 wait = soonest;
    run_as_table(compiled.definition, [&] {
        plan::Scale scale = compiled.horizon->scale();
        plan::Cut stored = get_rollup(table).boundary.in(scale);
        for (Boundary boundary(*compiled.horizon, compiled.circuit().division.floor);
             wait < latest && !scale.is_before(stored, boundary.at(feed::dated(now + 2 * wait)));)
            wait *= 2;
    });
    return now + wait;
}

bool feeds_rollup(Oid table) {
    check_stack_depth();
    pg::Vector<Oid> holders = has_rollups() ? holders_of_rows(table) : pg::Vector<Oid>();
    return !holders.empty() &&
           std::ranges::any_of(feed::subscriptions_to(holders.back()), [](const feed::Subscription &reader) {
               std::optional<Definition> definition = find_definition(reader.consumer);
               return definition && (definition->frozen || feeds_rollup(reader.consumer));
           });
}

void date_changes(Oid table, feed::Period period) {
    TimestampTz now = feed::dated(GetCurrentTimestamp());
    feed::record_origin(holders_of_rows(table).back(), period.is_empty() ? feed::Period{now, now} : period);
}

feed::Period origin_of(const Compiled &compiled, const State &state, const Finished &refresh) {
    TimestampTz now = feed::dated(GetCurrentTimestamp());
    bool is_dated = refresh.is_dated && state.cursor;
    core::Frontier cursor = state.cursor.value_or(core::Frontier{});
    auto each_batch = [&](auto visit) {
        for (const Partition &partition : is_dated ? compiled.partitions : Partitions())
            if (const plan::Source &source = compiled.circuit().sources[static_cast<int>(partition.source)];
                !source.is_shared && !feed::is_quiet_since(partition.table, cursor))
                feed::Reader(partition.table, cursor, refresh.frontier, compiled.routed_consumer())
                    .each([&](const feed::SegmentScan &batch) {
                        visit(batch, compiled.upstream.contains(source.table));
                    });
    };
    feed::Dates dates;
    each_batch([&](const feed::SegmentScan &batch, bool) { dates.add(batch); });
    dates.finish();
    feed::Period period;
    each_batch([&](const feed::SegmentScan &batch, bool is_derived) { period.add(dates.of(batch, is_derived)); });
    // What was not captured has happened at any time since its rows were last known to be right.
    TimestampTz known = state.data_snapshot ? feed::dated(state.data_snapshot->time) : now;
    if (!is_dated)
        period.add({known, now});
    else if (compiled.circuit().is_polled() && refresh.outcome.rows.inserted + refresh.outcome.rows.deleted > 0)
        period.add({std::min(state.due_at ? feed::dated(*state.due_at) : known, now), now});
    return period;
}

} // namespace trickle::table
