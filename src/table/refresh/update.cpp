#include "table/refresh/update.hpp"

#include "feed/capture/capture.hpp"
#include "feed/capture/pending.hpp"
#include "pg/fence.hpp"
#include "pg/session/snapshots.hpp"
#include "plan/dependencies/relations.hpp"
#include "table/output/output_log.hpp"
#include "table/output/output_rows.hpp"
#include "table/refresh/storage.hpp"
#include "engine/due.hpp"
#include "engine/joins/render.hpp"
#include "table/refresh/shared.hpp"
#include "table/rollups/freeze.hpp"

namespace trickle::table {

namespace {

/// An old snapshot can show a key twice: in a row that others have deleted since, and in one that this transaction
/// has written. A lookup counts on there being one.
void require_unique_keys(const plan::Circuit &circuit, const core::Frontier &frontier) {
    core::Frontier others = feed::committed_frontier(GetActiveSnapshot());
    auto is_changed = [&](const plan::Input &input, const core::Frontier &by) {
        return std::ranges::any_of(plan::tables_of(input.table, input.with_children),
                                   [&](Oid table) { return feed::has_backlog(table, others, by); });
    };
    for (const plan::Stage *stage : circuit.stages)
        for (const plan::Block *block : stage->blocks())
            for (const plan::Input &input : block->inputs)
                if (input.is_lookup && OidIsValid(input.table) && is_changed(input, frontier) &&
                    is_changed(input, feed::latest_frontier()))
                    pg::snapshot_too_old(
                        psprintf("Table \"%s\" was changed both by this transaction and by a later one.",
                                 get_rel_name(input.table)));
}

class Updater {
  public:
    /// `settled` is what has been written to frozen rows already, if anything.
    Updater(Compiled &compiled, State &state, Finished &refresh, const engine::Delta *settled)
        : compiled_(compiled), state_(state), refresh_(refresh), settled_(settled),
          batch_(next_wanted_batch(compiled.definition)), was_rewritten_(state.own_file != compiled.own_file) {}

    /// Follows the captured changes, unless it finds that another path is needed.
    /// With `may_sleep`, the clock alone is no reason to.
    std::optional<Demand> follow_changes(bool may_sleep);
    /// Takes the path that is demanded.
    void evaluate_whole(Demand demand);

  private:
    std::optional<Demand> propagate(const PartitionChanges &partitions, engine::Caution caution);
    bool is_full_cheaper(int64 changes);
    void run_stages(Action action);
    void finish(engine::Run &run);
    bool forbids_full() const { return refresh_.graph && refresh_.graph->forbids_full; }

    Compiled &compiled_;
    State &state_;
    Finished &refresh_;
    const engine::Delta *settled_;
    std::optional<WantedBatch> batch_;
    bool was_rewritten_;
};

bool Updater::is_full_cheaper(int64 changes) {
    core::RefreshCosts &costs = state_.costs;
    if (changes < core::RefreshCosts::min_rows && costs.excess_ms <= 0)
        return false;
    double rows = source_rows(compiled_);
    return costs.full_is_cheaper(changes, rows) || costs.avoids_excess({changes, refresh_.changed_sources, rows});
}

std::optional<Demand> Updater::follow_changes(bool may_sleep) {
    const plan::Circuit &circuit = compiled_.circuit();
    std::optional<core::Frontier> stored =
        compiled_.subscriber ? state_.cursor : feed::find_cursor(compiled_.definition.table);
    core::Frontier cursor = stored.value_or(core::Frontier{});
    if (!refresh_.frontier.includes(cursor))
        return Demand{Action::Reinitialize, "its last refresh is not in this database's past"};
    if (stored && state_.cursor && !(cursor.includes(*state_.cursor) && state_.cursor->includes(cursor)))
        return Demand{Action::Reinitialize, "its place in the feed is not that of its rows"};
    PartitionChanges partitions(compiled_, state_, cursor, refresh_.frontier);
    int64 changes = refresh_.outcome.changes_read = partitions.count();
    refresh_.read = partitions.read();

    if (partitions.obstacle() || was_rewritten_)
        return Demand{Action::Full, partitions.obstacle() ? partitions.obstacle() : "the table was rewritten"};
    refresh_.is_dated = !partitions.any_moved();
    bool is_idle = partitions.changed_sources() == 0 && !partitions.any_moved();
    if (is_idle && (!circuit.is_polled() || may_sleep)) {
        refresh_.due_at = state_.due_at;
        return std::nullopt;
    }
    if (compiled_.is_bypassed)
        return Demand{Action::Full, "its stages had failed, and were built again"};
    if (circuit.root().kind == plan::Stage::Kind::Recompute)
        return Demand{Action::Full, circuit.root().recompute.cause};
    refresh_.changed_sources = partitions.changed_sources();
    refresh_.changes = partitions.counts();
    if (compiled_.definition.mode != RefreshMode::Differential && !forbids_full() && is_full_cheaper(changes))
        return Demand{Action::Full, psprintf("cheaper than following " INT64_FORMAT " changes", changes)};

    std::optional<Demand> demand;
    MemoryContext outer = CurrentMemoryContext, work = pg::make_context("trickle differential");
    MemoryContextSwitchTo(work);
    ErrorData *error = pg::attempt([&] { demand = propagate(partitions, engine::Caution::Usual); });
    if (error && error->sqlerrcode != pg::contents_diverged && may_be_phantom(error)) {
        MemoryContextReset(work);
        pg::see_own_writes();
        error = pg::attempt([&] { demand = propagate(partitions, engine::Caution::CancelFirst); });
    }
    MemoryContextSwitchTo(outer);
    // The terms have read a partition that came meanwhile, which is no divergence. The refresh starts again.
    if (error && !compiled_.is_as_planned(state_))
        ReThrowError(error);
    if (error && error->sqlerrcode == pg::contents_diverged) {
        ereport(WARNING, errcode(error->sqlerrcode), errmsg_internal("%s", error->message),
                errdetail("Stream table \"%s\" is being rebuilt.", get_rel_name(compiled_.definition.table)));
        demand = {Action::Reinitialize, error->message};
    } else if (error && may_be_phantom(error)) {
        demand = {Action::Full, psprintf("following the changes failed: %s", error->message)};
    } else if (error) {
        ReThrowError(error);
    }
    // A table that is being written to is soon refreshed again anyway.
    if (!demand && is_idle && !refresh_.keeps_clock && circuit.follows_only_the_clock())
        pg::attempt_on_data(
            [&] { refresh_.due_at = engine::next_due_time(compiled_.program, GetCurrentTransactionStartTimestamp()); });
    if (demand)
        demand->reason = pstrdup(demand->reason);
    refresh_.activity = refresh_.activity.copy();
    MemoryContextDelete(work);
    return demand;
}

std::optional<Demand> Updater::propagate(const PartitionChanges &partitions, engine::Caution caution) {
    engine::Run run(compiled_.program, caution);
    if (const char *problem = partitions.load(run)) {
        run.finish();
        return Demand{Action::Full, problem};
    }
    run.propagate(!refresh_.keeps_clock);
    const plan::Stage *recomputed = run.recomputed_stage();
    finish(run);
    // With only a clock to look at, as for current_date within a day, nothing may have changed after all.
    bool has_changes = partitions.count() > 0 || partitions.any_moved() ||
                       std::ranges::any_of(refresh_.activity.span(),
                                           [](const engine::StageActivity &stage) { return stage.changes_in > 0; });
    refresh_.outcome.action = recomputed ? Action::Full : has_changes ? Action::Differential : Action::NoData;
    refresh_.outcome.reason = recomputed ? recomputed->recompute.cause : nullptr;
    return std::nullopt;
}

void Updater::run_stages(Action action) {
    pg::see_own_writes();
    if (action == Action::Reinitialize || compiled_.is_bypassed) {
        refresh_.activity = reinitialize(compiled_, state_);
        return;
    }
    engine::Run run(compiled_.program);
    run.recompute();
    finish(run);
}

/// The output is written here, where it is at hand, and undone with the rest if this path fails.
void Updater::finish(engine::Run &run) {
    // After a rewrite, the rows that the difference starts from may not be those that the consumers have.
    if (batch_ && !was_rewritten_) {
        pg::Vector<const engine::Delta *> parts = {settled_, run.output()};
        parts.keep_if([](const engine::Delta *part) { return part != nullptr; });
        refresh_.payload = parts.empty() ? Payload{} : write_payload(compiled_.definition.table, *batch_, parts.span());
    }
    refresh_.activity = run.finish();
}

/// A stage works on all its input, where the server's plan may never get to a row that an expression fails on.
/// So an error is the user's only if the query itself raises it.
void Updater::evaluate_whole(Demand demand) {
    refresh_.payload.reset();
    refresh_.keeps_clock = false;
    refresh_.outcome.action = demand.action;
    refresh_.outcome.reason = demand.reason;
    if (compiled_.circuit().root().kind == plan::Stage::Kind::Recompute && !compiled_.horizon) {
        run_stages(demand.action);
        return;
    }
    auto attempt = [&](Action action) {
        State before = state_;
        ErrorData *error = pg::attempt([&] { run_stages(action); });
        if (error && (!may_be_phantom(error) ||
                      ERRCODE_TO_CATEGORY(error->sqlerrcode) == ERRCODE_INTEGRITY_CONSTRAINT_VIOLATION))
            ReThrowError(error);
        if (error) {
            state_ = before;
            refresh_.payload.reset();
        }
        return error;
    };
    if (plan::Workload workload = {engine::estimate}; demand.action == Action::Reinitialize && !compiled_.is_bypassed) {
        if (!compiled_.subscriber)
            offer_stages(compiled_);
        pg::attempt_on_data([&] { retune(compiled_, state_.tuning, &workload); });
        // It is filled from the rows that a shared arrangement has now, after what was written to that just now.
        refresh_.frontier = feed::current_frontier();
        state_.reviewed_sources = 0;
    }
    ErrorData *error = attempt(demand.action);
    // Tuning has stages evaluate expressions on still more rows.
    if (error && retune(compiled_, state_.tuning, nullptr))
        error = attempt(Action::Reinitialize);
    refresh_.has_failed = error && compiled_.subscriber;
    if (error == nullptr || refresh_.has_failed)
        return;

    Compiled direct = compiled_;
    direct.is_bypassed = true;
    direct.program.circuit.stages = {plan::recompute_stage(compiled_.query_as_written(), "a stage that failed")};
    pg::see_own_writes();
    refresh_.activity = reinitialize(direct, state_);
    refresh_.outcome.reason = psprintf("following the changes failed: %s", error->message);
}

} // namespace

void require_usable_snapshot(const Compiled &compiled, const core::Frontier &frontier) {
    for (const Partition &partition : compiled.partitions)
        if (!feed::is_recorded_after(partition.table, frontier))
            pg::snapshot_too_old(psprintf("The changes to table \"%s\" since this transaction began are not on record.",
                                          get_rel_name(partition.table)));
    require_unique_keys(compiled.circuit(), frontier);
    pg::Vector<Oid> relations = compiled.circuit().relations.copy();
    relations.push_back(compiled.definition.table);
    for (Oid relation : relations)
        if (pg::was_rewritten_since(relation, GetActiveSnapshot()))
            pg::snapshot_too_old(psprintf("Table \"%s\" was truncated or rewritten after this transaction began.",
                                          get_rel_name(relation)));
    for (Oid relation : relations)
        if (pg::children_changed_since(relation, GetActiveSnapshot()))
            pg::snapshot_too_old(psprintf("Table \"%s\" gained or lost a partition after this transaction began.",
                                          get_rel_name(relation)));
}

bool may_be_phantom(const ErrorData *error) {
    switch (ERRCODE_TO_CATEGORY(error->sqlerrcode)) {
    case ERRCODE_TRANSACTION_ROLLBACK:
    case ERRCODE_INSUFFICIENT_RESOURCES:
    case ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE:
    case ERRCODE_OPERATOR_INTERVENTION:
    case ERRCODE_SYSTEM_ERROR:
        return false;
    default:
        return error->sqlerrcode != pg::history_lost && error->sqlerrcode != pg::feed_corrupt;
    }
}

Finished update(Compiled &compiled, State &state, std::optional<Demand> demand, const Graph *graph, Initiator initiator,
                bool may_keep_clock, TimestampTz time) {
    Finished refresh = {.graph = graph, .keeps_clock = may_keep_clock && !compiled.circuit().recompute_stage()};
    refresh.outcome.started_at = GetCurrentTimestamp();
    bool has_written = TransactionIdIsValid(GetTopTransactionIdIfAny());
    for (const Partition &partition : has_written ? compiled.partitions : Partitions())
        feed::require_captured(partition.table);
    if (!compiled.shared.empty())
        run_as_table(compiled.definition, [&] {
            if (!update_shared(compiled, demand, graph, initiator))
                demand = {Action::Reinitialize, "a stage that it shared has failed"};
        });
    refresh.frontier = feed::current_frontier();
    pg::see_own_writes();
    if (IsolationUsesXactSnapshot())
        require_usable_snapshot(compiled, refresh.frontier);

    run_as_table(compiled.definition, [&] {
        pg::check_permissions(compiled.circuit().permissions);
        hide_session(compiled);
        Settled settled = compiled.horizon ? freeze(compiled, state, time, refresh.frontier) : Settled();
        refresh.has_frozen = settled.has_moved;
        refresh.frozen_rows = settled.rows;
        Updater updater(compiled, state, refresh, settled.change);
        if (!demand)
            demand = updater.follow_changes(initiator == Initiator::Scheduler &&
                                            state.is_asleep_at(GetCurrentTransactionStartTimestamp()));
        if (graph && graph->forbids_full && (demand || refresh.outcome.action == Action::Full))
            ereport(ERROR, errcode(pg::full_refused),
                    errmsg("stream table \"%s\" needs a %s refresh", get_rel_name(compiled.definition.table),
                           action_name(demand ? demand->action : Action::Full)),
                    errdetail("The reason: %s.", demand ? demand->reason : refresh.outcome.reason),
                    errhint("Refresh the graph with full_policy ALLOW."));
        if (demand)
            updater.evaluate_whole(*demand);
        if (refresh.outcome.action == Action::NoData && settled.rows.inserted + settled.rows.deleted > 0)
            refresh.outcome.action = Action::Differential;
        if (settled.change)
            settled.change->release();
    });
    return refresh;
}

} // namespace trickle::table
