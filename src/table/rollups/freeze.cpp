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

class Freezer {
  public:
    Freezer(Compiled &compiled, Rollup &rollup)
        : compiled_(compiled), rollup_(rollup), scale_(compiled.horizon->scale()),
          pool_(pg::make_context("trickle deltas")) {}

    /// As in a first fill.
    void fill(const plan::Range &range) { write(difference({range}, nullptr)); }
    void settle(const State &state, plan::Cut from, plan::Cut to, TimestampTz time, const core::Frontier &frontier);

    Settled settled;

  private:
    engine::Delta *make_delta() const {
        return engine::Delta::create(engine::RowShape(compiled_.circuit().root().columns.span()), pool_);
    }
    /// From the stored rows in the ranges to the query's.
    engine::Delta *difference(const pg::Vector<plan::Range> &ranges, const Timeline *timeline,
                              engine::Delta *into = nullptr) const;
    void write(engine::Delta *change);
    void doubt_if_different(const plan::Range &range);

    Compiled &compiled_;
    Rollup &rollup_;
    plan::Scale scale_;
    MemoryContext pool_;
};

engine::Delta *Freezer::difference(const pg::Vector<plan::Range> &ranges, const Timeline *timeline,
                                   engine::Delta *into) const {
    engine::Delta *change = into ? into : make_delta();
    for (const plan::Range &range : ranges)
        evaluate_range(compiled_, range, timeline, [&](engine::Row row) { change->add(row, 1); });
    scan_range(compiled_, {ranges[0].from, ranges.back().to}, [&](engine::Row row) { change->add(row, -1); });
    change->finish();
    return change;
}

void Freezer::write(engine::Delta *change) {
    settled.rows = compiled_.program.target->write(*change);
    settled.change = change;
}

/// Nothing shows that a change was lost if the sources still give what is stored.
void Freezer::doubt_if_different(const plan::Range &range) {
    bool is_same = false;
    pg::attempt_on_data([&] {
        engine::Delta *change = difference({range}, nullptr);
        is_same = change->size() == 0;
        change->release();
    });
    if (!is_same)
        rollup_.doubt.add(scale_, range);
}

void Freezer::settle(const State &state, plan::Cut from, plan::Cut to, TimestampTz time,
                     const core::Frontier &frontier) {
    const plan::Circuit &circuit = compiled_.circuit();
    Timeline timeline(compiled_, rollup_, from, to, pool_);
    timeline.read(state, frontier);
    settled.period = timeline.period;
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
    // A state of the sources that the query fails on would else stop the table for good.
    if (engine::Delta *change = ranges.empty() ? nullptr : make_delta()) {
        if (pg::attempt_on_data([&] { difference(ranges, &timeline, change); })) {
            rollup_.doubt.add(scale_, {start, to});
            change->release();
        } else {
            write(change);
        }
    }
    timeline.release();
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
        if (strcmp(rollup.key, key) != 0)
            rollup = {definition.table, key};
        rollup.state_from = StoredCut::of(scale, Boundary(horizon).at(feed::dated(GetCurrentTimestamp())));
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

Settled freeze(Compiled &compiled, State &state, TimestampTz time, const core::Frontier &frontier) {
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
    if (is_unfilled)
        freezer.fill({from, to});
    else
        freezer.settle(state, from, to, feed::dated(time), frontier);
    state.own_file += compiled.own_file - own_file;

    freezer.settled.has_moved = scale.is_before(from, to);
    if (freezer.settled.has_moved) {
        rollup.boundary = StoredCut::of(scale, to);
        rollup.held_rows += rows_in_range(compiled, {scale.greatest(from, state_from), to});
    }
    if (freezer.settled.has_moved || rollup.late_inserts != before.late_inserts ||
        rollup.late_deletes != before.late_deletes) {
        rollup.examined = frontier;
        store_rollup(rollup);
    }
    return freezer.settled;
}

bool close_history(Oid table, HistoryWork work, void *argument) {
    lock_with_upstream(table);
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
        hide_session_settings(compiled);
        settled = freeze(compiled, state, time, frontier);
    });
    if (settled.change)
        settled.change->release();
    outcome.rows = settled.rows;
    if (!settled.period.is_empty() && feeds_rollup(table))
        date_changes(table, settled.period);
    if (Oid own_file = compiled.own_file; work) {
        outcome.rows += work(compiled, argument);
        state.own_file += compiled.own_file - own_file;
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
            hide_session_settings(next);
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
    feed::record_origin(holders_of_rows(table).back(), period);
}

feed::Period origin_of(const Compiled &compiled, const State &state, const Finished &refresh) {
    TimestampTz now = feed::dated(GetCurrentTimestamp());
    feed::Dates dates;
    bool is_dated = refresh.is_dated && state.cursor && !compiled.circuit().is_polled();
    for (const Partition &partition : is_dated ? compiled.partitions : Partitions())
        if (const plan::Source &source = compiled.circuit().sources[static_cast<int>(partition.source)];
            !source.is_shared && (!feed::is_quiet_since(partition.table, state.cursor.value_or(core::Frontier{}))))
            feed::Reader(partition.table, state.cursor.value_or(core::Frontier{}), refresh.frontier,
                         compiled.routed_consumer())
                .each([&](const feed::SegmentScan &batch) {
                    dates.add(batch, compiled.upstream.contains(source.table));
                });
    dates.finish();
    return is_dated ? dates.whole() : feed::Period{state.data_snapshot ? state.data_snapshot->time : now, now};
}

} // namespace trickle::table
