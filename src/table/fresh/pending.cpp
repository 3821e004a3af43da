#include "table/fresh/pending.hpp"

#include "feed/buffers/writers.hpp"
#include "feed/capture/capture.hpp"
#include "feed/capture/pending.hpp"
#include "feed/wal/drain.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/session/snapshots.hpp"
#include "plan/dependencies/relations.hpp"
#include "plan/division/forms.hpp"
#include "plan/stages/block.hpp"
#include "table/fresh/evaluation.hpp"
#include "table/refresh/finalize.hpp"
#include "table/rollups/freeze.hpp"
#include "table/rollups/timeline.hpp"

namespace trickle::table {

namespace {

/// Up to the first, changes are always merged. Up to the second they are if the sources have so many rows for each.
constexpr int64 few_changes = 50, some_changes = 1000, rows_per_change = 50;

/// What a change takes to merge, in the planner's units. A keyed stage is evaluated again for each key.
Cost cost_per_change(const plan::Circuit &circuit) {
    Cost cost = 0.25;
    for (const plan::Stage *stage : circuit.stages) {
        cost += stage->kind == plan::Stage::Kind::Keyed ? 8 : 0;
        for (const plan::Block &block : stage->input)
            cost += 0.25 * block.inputs.size() * block.inputs.size();
    }
    return cost;
}

/// Whether nothing has been written to what the table rests on since this backend last found it up to date.
bool is_still_current(Oid table, const core::Frontier &now) {
    check_stack_depth();
    const Compiled *compiled = find_compiled(table);
    if (!compiled || !compiled->current_at || !now.includes(*compiled->current_at))
        return false;
    auto is_unaltered = [&](Oid relation) { return feed::is_unaltered_since(relation, *compiled->current_at); };
    return is_unaltered(table) && std::ranges::all_of(compiled->circuit().relations, is_unaltered) &&
           std::ranges::all_of(compiled->partitions,
                               [&](const Partition &partition) {
                                   return feed::is_quiet_since(partition.table, *compiled->current_at) &&
                                          (now.own_xid == 0 || (!feed::has_written(partition.table) &&
                                                                !feed::has_changes_from(partition.table, 0)));
                               }) &&
           std::ranges::all_of(compiled->upstream, [&](Oid upstream) { return is_still_current(upstream, now); });
}

void note_current(const Compiled &compiled, const core::Frontier &now) {
    if (compiled.circuit().is_polled() || compiled.login_settings || !compiled.decoded.empty() || now.own_xid != 0)
        return;
    if (compiled.current_at && !compiled.current_at->running.empty())
        pfree(const_cast<core::Xid *>(compiled.current_at->running.data()));
    pg::Vector<core::Xid> running;
    pg::in_context(compiled.program.context, [&] { running.append(now.running); });
    compiled.current_at = {.xmax = now.xmax, .running = running.span()};
}

/// A comparison tells the forms of the key itself apart only by another collation.
bool keeps_groups_whole(Node *key) {
    return !pg::any_node(key, [&](Node *node, int) {
        if (IsA(node, List) || IsA(node, CaseWhen) || !contain_var_clause(node))
            return false;
        return (node != key || OidIsValid(exprCollation(node))) && !plan::has_one_form(node);
    });
}

/// The key that the source's rows have for one column of the result, over its captured columns. Null if there is none.
Node *source_key(const Compiled &compiled, int source, int column) {
    const plan::Circuit &circuit = compiled.circuit();
    pg::Vector<Compiled::SourceKeys> &known = compiled.source_keys;
    if (std::ranges::count(known, column, &Compiled::SourceKeys::column) == 0) {
        pg::ColumnType type = circuit.root().columns[column];
        plan::Circuit divided = circuit;
        divided.undivided = circuit.rewritten ? circuit.rewritten : circuit.query;
        divided.division = plan::divide(divided.undivided, type.var(1, column + 1), {});
        List *keys = NIL;
        for (const plan::Source &each : circuit.sources) {
            Node *key = divided.division.obstacle || each.is_shared ? nullptr : captured_key(divided, each);
            keys = lappend(keys, keeps_groups_whole(key) ? key : nullptr);
        }
        pg::in_context(compiled.program.context, [&] { known.push_back({column, pg::copy(keys)}); });
    }
    return pg::nth(std::ranges::find(known, column, &Compiled::SourceKeys::column)->keys, source);
}

/// What the reader's conditions say about a source's rows. Tuning may have mixed the keys in its stages.
List *conditions_on(const Compiled &compiled, int source, List *conditions) {
    List *own = NIL;
    bool is_mixed = compiled.circuit().has_tuning_stages || !compiled.shared.empty();
    for (Node *condition : pg::each<Node>(is_mixed ? NIL : conditions)) {
        Node *key = source_key(compiled, source, linitial_node(Var, pull_var_clause(condition, 0))->varattno - 1);
        if (key)
            own = lappend(own, pg::rewrite(condition, [&](Node *node) { return IsA(node, Var) ? key : nullptr; }));
    }
    return own;
}

template <class Work>
void as_table(const Compiled &compiled, Work work) {
    run_as_table(compiled.subscriber ? compiled.subscriber->definition : compiled.definition, [&] {
        pg::check_permissions(compiled.circuit().permissions);
        hide_session(compiled);
        work();
    });
}

class Previewer {
  public:
    Previewer(Pending &result, const core::Frontier &now, std::optional<int64> budget)
        : result_(result), now_(now), budget_(budget) {}

    /// Adds the table's change to `into`, or gives the result a reason why it cannot.
    void preview(Compiled &compiled, List *conditions, engine::Delta *&into, bool is_top);

  private:
    /// The changes that other circuits would make to its sources, by source.
    using Overlays = pg::Vector<engine::Delta *>;

    bool give_up(const char *reason, ReadPath path = ReadPath::Evaluated) {
        result_.reason = result_.reason ? result_.reason : reason;
        result_.path = std::max(result_.path, path);
        return false;
    }
    engine::Delta &delta_for(const Compiled &compiled, engine::Delta *&delta) const {
        return *(delta =
                     delta ? delta
                           : engine::Delta::create(engine::RowShape(compiled.circuit().root().columns.span()), pool_));
    }
    const char *obstacle_in(const Compiled &compiled, const State &state) const;
    bool is_affordable(const Compiled &compiled, int64 changes) const;
    Overlays overlays_of(const Compiled &compiled);
    void run(Compiled &compiled, const PartitionChanges &changes, const Overlays &overlays, List *conditions,
             const plan::Cut &boundary, engine::Delta &into);

    Pending &result_;
    const core::Frontier &now_;
    /// In changes.
    std::optional<int64> budget_;
    MemoryContext pool_ = pg::make_context("trickle deltas");
    pg::Vector<std::pair<Oid, engine::Delta *> *> done_;
};

const char *Previewer::obstacle_in(const Compiled &compiled, const State &state) const {
    if (!state.cursor || !now_.includes(*state.cursor) || !compiled.is_as_last_refreshed(state))
        return "the table has to be filled or rebuilt first";
    for (const Partition &partition : compiled.partitions)
        if (feed::has_uncaptured_rows(partition.table) ||
            feed::has_changes_from(partition.table, GetActiveSnapshot()->curcid))
            return "this statement is changing a source";
        else if (!compiled.decoded.empty() && feed::has_written(partition.table) &&
                 feed::find_source(partition.table).value_or(feed::Source{}).method == feed::Method::Wal)
            return "this transaction has changed a source that is captured from the WAL";
    if (!compiled.decoded.empty() && (RecoveryInProgress() || !feed::decoder.status().is_served))
        return "no decoder is reading the WAL here";
    return nullptr;
}

bool Previewer::is_affordable(const Compiled &compiled, int64 changes) const {
    if (budget_)
        return changes < *budget_;
    return changes <= few_changes ||
           (changes < some_changes && static_cast<double>(changes * rows_per_change) <= source_rows(compiled));
}

Previewer::Overlays Previewer::overlays_of(const Compiled &compiled) {
    Overlays overlays;
    for (const plan::Source &source : compiled.circuit().sources) {
        engine::Delta *&overlay = overlays.push_back(nullptr);
        Compiled *const *shared = std::ranges::find(compiled.shared, source.table,
                                                    [](const Compiled *each) { return each->definition.table; });
        if (!source.is_read || (shared == compiled.shared.end() && !compiled.upstream.contains(source.table)))
            continue;
        // A table can be reached in many ways.
        auto *const *known = std::ranges::find(done_, source.table, [](auto *each) { return each->first; });
        if (known != done_.end()) {
            overlay = (*known)->second;
            continue;
        }
        preview(shared != compiled.shared.end() ? **shared : compile(source.table), NIL, overlay, false);
        if (overlay)
            overlay->finish();
        overlay = overlay && overlay->size() > 0 ? overlay : nullptr;
        done_.push_back(pg::make<std::pair<Oid, engine::Delta *>>(source.table, overlay));
    }
    return overlays;
}

void Previewer::run(Compiled &compiled, const PartitionChanges &changes, const Overlays &overlays, List *conditions,
                    const plan::Cut &boundary, engine::Delta &into) {
    const plan::Circuit &circuit = compiled.circuit();
    engine::Run run(compiled.program);
    for (int i = 0; i < circuit.sources.size(); i++) {
        const plan::Source &source = circuit.sources[i];
        pg::Vector<engine::TableChanges> tables = changes.of_source(i).copy();
        for (Oid table : source.tables)
            if (feed::count_unwritten_changes(table) > 0)
                tables.push_back({table, plan::columns_in(source, table).value_or(pg::Vector<int>()), {}, 0, true});
        if (source.is_read && (!tables.empty() || overlays[i]) &&
            run.read_changes(i, tables.span(), {conditions_on(compiled, i, conditions), overlays[i]})) {
            give_up("a change to a source cannot be told as rows");
            return;
        }
    }
    if (const char *obstacle = run.preview()) {
        give_up(obstacle);
        return;
    }
    const Horizon *horizon = compiled.horizon;
    std::optional<pg::Formula> is_live;
    if (horizon)
        is_live.emplace(horizon->scale().condition(horizon->key, {boundary}), circuit.root().columns.span());
    if (const engine::Delta *output = run.output())
        output->each([&](engine::Row row, int64 weight) {
            if (!is_live || is_live->holds(row.values, row.nulls))
                into.add(row, weight);
        });
    run.finish();
}

void Previewer::preview(Compiled &compiled, List *conditions, engine::Delta *&into, bool is_top) {
    check_stack_depth();
    const plan::Circuit &circuit = compiled.circuit();
    Oid table = compiled.definition.table;
    State state = find_state(table, GetActiveSnapshot()).value_or(State{table});
    if (const char *obstacle = obstacle_in(compiled, state)) {
        give_up(obstacle);
        if (is_top && compiled.horizon)
            as_table(compiled,
                     [&] { result_.boundary = preview_freezing(compiled, state, now_, delta_for(compiled, into)); });
        return;
    }
    PartitionChanges changes(compiled, state, state.cursor.value_or(core::Frontier{}), now_,
                             budget_.value_or(some_changes));
    int64 count = changes.count();
    for (const Partition &partition : now_.own_xid != 0 ? compiled.partitions : Partitions())
        count += feed::count_unwritten_changes(partition.table);
    result_.changes += count;
    Overlays overlays = overlays_of(compiled);
    TimestampTz now = GetCurrentTransactionStartTimestamp();
    bool is_asleep = state.is_asleep_at(now) && state.data_snapshot && state.data_snapshot->time <= now;
    if (count == 0 && !changes.obstacle() && changes.changed_sources() == 0 && (!circuit.is_polled() || is_asleep) &&
        !result_.reason && std::ranges::count(overlays, nullptr) == overlays.size()) {
        if (!compiled.subscriber)
            note_current(compiled, now_);
        return;
    }

    if (changes.obstacle())
        give_up("a source was truncated or rewritten");
    else if (compiled.is_bypassed || circuit.root().kind == plan::Stage::Kind::Recompute)
        give_up("its refreshes are FULL");
    else if (!is_affordable(compiled, count))
        give_up("too many changes are pending", ReadPath::Backlogged);
    // A rebuild gives the stages new tables, in which an older snapshot finds nothing.
    else if (std::ranges::any_of(compiled.program.storage, [](const engine::Locator &stage) {
                 return !feed::is_unaltered_since(stage.table, feed::committed_frontier(GetActiveSnapshot())) &&
                        pg::was_rewritten_since(stage.table, GetActiveSnapshot());
             }))
        give_up("the table was rebuilt after this snapshot was taken");
    if (result_.reason && !(is_top && compiled.horizon))
        return;

    as_table(compiled, [&] {
        plan::Cut boundary =
            compiled.horizon ? preview_freezing(compiled, state, now_, delta_for(compiled, into)) : plan::Cut{};
        if (is_top && compiled.horizon)
            result_.boundary = boundary;
        if (!result_.reason)
            run(compiled, changes, overlays, conditions, boundary, delta_for(compiled, into));
    });
}

Pending attempt_preview(Oid table, List *conditions, const core::Frontier &now, std::optional<int64> budget) {
    Pending result;
    MemoryContext outer = CurrentMemoryContext, scratch = pg::make_context("trickle preview");
    ResourceOwner owner = CurrentResourceOwner;
    // A refresh may hold the table of a stage until it commits.
    int lock_timeout = std::exchange(LockTimeout, 1);
    MemoryContextSwitchTo(scratch);
    ErrorData *error = pg::peek([&] {
        engine::Delta *change = nullptr;
        Compiled &compiled = compile(table);
        Previewer(result, now, budget).preview(compiled, conditions, change, true);
        if (change)
            change->finish();
        MemoryContextSwitchTo(outer);
        if (result.boundary)
            result.boundary = compiled.horizon->scale().copy(*result.boundary);
        result.reason = result.reason ? pstrdup(result.reason) : nullptr;
        if (change && change->size() > 0) {
            std::swap(owner, CurrentResourceOwner);
            result.change = engine::Delta::create(engine::RowShape(compiled.circuit().root().columns.span()), outer);
            std::swap(owner, CurrentResourceOwner);
            change->each([&](engine::Row row, int64 weight) { result.change->add(row, weight); });
            result.change->finish();
        }
        // The timer may have run out just as a lock was granted.
        CHECK_FOR_INTERRUPTS();
    });
    LockTimeout = lock_timeout;
    MemoryContextSwitchTo(outer);
    if (error && (error->sqlerrcode == ERRCODE_QUERY_CANCELED ||
                  (error->sqlerrcode == ERRCODE_T_R_SERIALIZATION_FAILURE && RecoveryInProgress())))
        ReThrowError(error);
    if (error) {
        if (result.change)
            result.change->release();
        result = {ReadPath::Evaluated, result.changes,
                  error->sqlerrcode == ERRCODE_LOCK_NOT_AVAILABLE ? "a table that the merge needs is locked"
                  : error->sqlerrcode == pg::history_lost         ? "the pending changes are not all on record"
                                                                  : "the pending changes could not be followed"};
    } else if (!result.reason && (result.changes > 0 || result.change)) {
        result.path = ReadPath::Merged;
    }
    MemoryContextDelete(scratch);
    return result;
}

} // namespace

bool is_known_to_be_current(Oid table) {
    return !IsolationIsSerializable() && is_still_current(table, feed::unflushed_frontier());
}

Pending find_pending(Oid table, List *conditions) {
    // Its check of conflicts needs to see the sources being read.
    if (IsolationIsSerializable())
        return {ReadPath::Evaluated, 0, "the transaction is SERIALIZABLE"};
    core::Frontier now = feed::unflushed_frontier();
    if (IsInParallelMode())
        return {ReadPath::Evaluated, 0, "it is read within a parallel query"};
    Pending pending = attempt_preview(table, conditions, now, std::nullopt);
    if (pending.path != ReadPath::Backlogged || pending.changes < some_changes)
        return pending;
    Cost evaluation = Evaluation(table, pending.boundary).cost(conditions);
    auto budget = static_cast<int64>(evaluation / cost_per_change(compile(table).circuit()));
    if (budget <= pending.changes)
        return pending;
    if (pending.change)
        pending.change->release();
    return attempt_preview(table, conditions, now, budget);
}

} // namespace trickle::table
