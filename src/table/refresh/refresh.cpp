// The order is what makes a refresh right: lock the stream tables, lock what they read, mend their capture,
// and only then take the snapshot. Every member is then read and written under that one snapshot.
#include "table/refresh/refresh.hpp"

#include "feed/buffers/buffer.hpp"
#include "feed/capture/pending.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/progress.hpp"
#include "pg/session/snapshots.hpp"
#include "plan/dependencies/fingerprint.hpp"
#include "table/immediate/immediate.hpp"
#include "table/definition/restore.hpp"
#include "table/refresh/failures.hpp"
#include "table/refresh/storage.hpp"
#include "table/refresh/upstream.hpp"
#include "table/refresh/review.hpp"
#include "table/rollups/freeze.hpp"
#include "table/rollups/partitioning.hpp"
#include "table/fresh/reads.hpp"

extern "C" {
#include "tcop/utility.h"
}

namespace trickle::table {

namespace {

constexpr int max_attempts = 10;

struct Member {
    Oid table;
    Compiled *compiled;
    /// False if the table is only looked at, to see what moment it shows.
    bool is_refreshed = false;
    State state = {};
    std::optional<Demand> demand = {};
    /// Whether its rows are those of the refresh's own snapshot. Worked out when needed.
    std::optional<bool> is_now = {};
};

void require_managed(const Definition &definition) {
    if (definition.is_external)
        ereport(ERROR, errcode(pg::wrong_orchestration),
                errmsg("stream table \"%s\" is EXTERNAL", get_rel_name(definition.table)),
                errhint("Refresh it with trickle.refresh_graph_strict(), or set its orchestration mode to MANAGED."));
}

/// A crash empties an unlogged buffer. Other refreshes raise then, but a writer is not the one to tell.
bool has_emptied_buffer(Compiled &compiled) {
    if (!compiled.has_whole_buffers)
        compiled.has_whole_buffers = std::ranges::all_of(compiled.partitions, [](const Partition &partition) {
            std::optional<feed::Source> source = feed::find_source(partition.table);
            return !source || source->is_logged || feed::is_buffer_intact(*source);
        });
    return !compiled.has_whole_buffers;
}

class RefreshSet {
  public:
    explicit RefreshSet(Request &request) : request_(request) {}

    /// Returns with the refresh's snapshot pushed.
    void begin();
    /// Empty if it has to be begun again.
    std::optional<Outcome> try_run();

  private:
    Outcome run();
    void gather();
    void prepare(Member &member);
    void take_new_partitions(Member &member) const;
    bool is_unchanged() const;
    Member *find(Oid table) const;
    bool is_now(Member &member);
    DataSnapshot data_snapshot_of(Member &member);
    bool is_ahead(const Member &member) const;

    Request &request_;
    /// Upstream tables first.
    pg::Vector<Member> members_;
    DataSnapshot now_ = {};
    /// As late as the snapshot allows.
    TimestampTz snapshot_time_ = 0;
};

Member *RefreshSet::find(Oid table) const {
    Member *found = std::find_if(members_.begin(), members_.end(), [&](const Member &m) { return m.table == table; });
    return found == members_.end() ? nullptr : found;
}

void RefreshSet::gather() {
    members_.truncate(0);
    request_.working_on = request_.table;
    if (Graph *graph = request_.graph) {
        pg::Vector<Compiled *> all = locked_closure_of(graph->roots);
        graph->check(all);
        for (Compiled *compiled : all)
            members_.push_back({compiled->definition.table, compiled, true});
        return;
    }
    // A table that follows one other needs no lock on it: whatever the snapshot shows of it is a real moment.
    const Compiled *known = find_compiled(request_.table);
    bool may_go_alone = request_.upstream != Upstream::All &&
                        (known ? known->follows_one_table() : feed::subscriptions_of(request_.table).size() == 1);
    if (Compiled *alone = may_go_alone ? &lock_and_compile(request_.table) : nullptr;
        alone && alone->follows_one_table() && !get_state(alone->upstream[0]).is_restored) {
        if (alone->reason_to_reinitialize(get_state(request_.table)))
            refuse_cycle(request_.table);
        members_.push_back({request_.table, alone});
    } else {
        for (Compiled *compiled : locked_closure_of({&request_.table, 1}))
            members_.push_back({compiled->definition.table, compiled});
    }

    // Only now, under its lock, is it sure to stay so. Creating or altering a table fills it whoever refreshes it.
    const Definition &own = members_.back().compiled->definition;
    bool is_fill = request_.demand && request_.demand->action == Action::Reinitialize;
    if (request_.initiator == Initiator::Manual && !is_fill)
        require_managed(own);
    members_.back().is_refreshed = request_.initiator == Initiator::Scheduler && !is_fill
                                       ? own.is_schedulable()
                                       : request_.initiator == Initiator::Manual || !own.is_external;
    for (int i = members_.size() - 1; i >= 0 && request_.upstream != Upstream::None; i--)
        for (Oid table : members_[i].compiled->upstream)
            if (Member *upstream = find(table); upstream && members_[i].is_refreshed) {
                const Definition &definition = upstream->compiled->definition;
                // The rows of a restored table belong to no moment of this database, and nothing can be built on them.
                upstream->is_refreshed =
                    !definition.is_external && ((request_.upstream == Upstream::Scheduled ? definition.is_schedulable()
                                                                                          : !definition.is_suspended) ||
                                                get_state(table).is_restored);
            }
}

void RefreshSet::prepare(Member &member) {
    request_.working_on = member.table;
    member.state = get_state(member.table);
    if (!member.is_refreshed)
        return;
    LockRelationOid(member.table, RowExclusiveLock);
    if (member.table == request_.table)
        member.demand = request_.demand;
    bool is_demanded = member.demand && member.demand->action == Action::Reinitialize;
    if (const char *reason = member.compiled->reason_to_reinitialize(member.state); reason && !is_demanded)
        member.demand = {Action::Reinitialize, reason};
    else if (request_.initiator == Initiator::Writer && has_emptied_buffer(*member.compiled))
        member.demand = {Action::Reinitialize, "a crash has emptied an unlogged change buffer"};
    if ((member.demand && member.demand->action == Action::Reinitialize) ||
        member.compiled->has_new_partitions(member.state)) {
        const plan::Circuit &before = member.compiled->circuit();
        subscribe_to_sources(*member.compiled);
        member.compiled = &compile(member.table);
        // Planned again only for the new capture to be on record; anything else means starting over.
        if (plan::fingerprint(before) != plan::fingerprint(member.compiled->circuit()) ||
            !std::ranges::equal(before.relations, member.compiled->circuit().relations))
            member.compiled = nullptr;
    }
    if (member.compiled)
        enlist(*member.compiled);
}

/// Some DDL needs no lock that ours conflict with, and may have slipped in before the snapshot.
bool RefreshSet::is_unchanged() const {
    AcceptInvalidationMessages();
    bool may_be_lazy = !request_.afterwards && !IsolationUsesXactSnapshot();
    return std::all_of(members_.begin(), members_.end(), [&](Member &member) {
        // After the snapshot, so that it misses none that the snapshot shows as changed.
        if (member.compiled)
            member.compiled->lock_partitions(may_be_lazy && !member.demand ? &member.state : nullptr);
        if (member.compiled == nullptr || member.compiled->is_current)
            return member.compiled != nullptr;
        const Compiled *before = std::exchange(member.compiled, &compile(member.table));
        return before->fingerprint == member.compiled->fingerprint &&
               std::ranges::equal(before->partitions, member.compiled->partitions) &&
               before->program.storage.size() == member.compiled->program.storage.size() &&
               std::ranges::equal(before->circuit().relations.span(), member.compiled->circuit().relations.span());
    });
}

void RefreshSet::begin() {
    for (;;) {
        CHECK_FOR_INTERRUPTS();
        gather();
        for (Member &member : members_)
            prepare(member);
        pg::wait_point("refresh_locked");
        // A query that reads now() must get the very time that its rows are then said to belong to.
        bool reads_now = std::ranges::any_of(
            members_.span(), [](const Member &m) { return m.compiled && m.compiled->circuit().is_polled(); });
        now_.time =
            reads_now || IsolationUsesXactSnapshot() ? GetCurrentTransactionStartTimestamp() : GetCurrentTimestamp();
        snapshot_time_ = IsolationUsesXactSnapshot() ? now_.time : GetCurrentTimestamp();
        pg::push_statement_snapshot();
        if (is_unchanged())
            break;
        PopActiveSnapshot();
    }
    now_.frontier = feed::current_frontier();
    pg::wait_point("refresh_snapshot");

    for (const Member &member : IsolationUsesXactSnapshot() ? members_ : pg::Vector<Member>())
        require_latest_refresh(member.table);
    if (request_.graph)
        request_.graph->begin(now_);
}

/// A table that is left alone still shows the present if nothing that it reads has changed.
bool RefreshSet::is_now(Member &member) {
    check_stack_depth();
    if (member.is_now)
        return *member.is_now;
    const Compiled &compiled = *member.compiled;
    bool is_current = compiled.is_as_last_refreshed(member.state) && !compiled.circuit().is_polled();
    for (Oid upstream : compiled.upstream)
        is_current = is_current && is_now(*find(upstream));
    core::Frontier cursor = feed::find_cursor(member.table).value_or(core::Frontier{});
    for (const Partition &partition : compiled.partitions)
        is_current = is_current &&
                     !feed::has_backlog(partition.table, cursor, feed::current_frontier(), compiled.routed_consumer());
    member.is_now = is_current;
    return is_current;
}

/// The moment that the member will show once it is refreshed. Raises if its inputs show different ones.
DataSnapshot RefreshSet::data_snapshot_of(Member &member) {
    const Compiled &compiled = *member.compiled;
    pg::Vector<DataSnapshot> shown;
    Oid behind = InvalidOid;
    for (Oid table : compiled.upstream) {
        Member *upstream = find(table);
        std::optional<DataSnapshot> data_snapshot =
            upstream ? upstream->state.data_snapshot
                     : find_state(table, GetActiveSnapshot()).value_or(State{}).data_snapshot;
        if (!data_snapshot)
            ereport(ERROR, errcode(pg::inputs_disagree),
                    errmsg("upstream stream table \"%s\" has not been filled yet", get_rel_name(table)),
                    errhint("Refresh it first."));
        shown.push_back(*data_snapshot);
        if (upstream == nullptr || !is_now(*upstream))
            behind = table;
    }
    member.is_now = !OidIsValid(behind);
    if (*member.is_now)
        return now_;

    bool reads_only_those = shown.size() == compiled.circuit().sources.size() && !compiled.circuit().is_polled();
    auto is_same = [&](const DataSnapshot &other) {
        return other.frontier.includes(shown[0].frontier) && shown[0].frontier.includes(other.frontier);
    };
    if (!reads_only_those || !std::all_of(shown.begin(), shown.end(), is_same))
        ereport(ERROR, errcode(pg::inputs_disagree),
                errmsg("the inputs of stream table \"%s\" show different moments", get_rel_name(member.table)),
                errdetail("Stream table \"%s\" is behind, and is not part of this refresh.", get_rel_name(behind)),
                errhint("Refresh it first. Unless it is EXTERNAL, a schedule or upstream => true does that."));
    return shown[0];
}

/// Writers commit in another order than they begin. Were one to turn a table's clock back to its own now(), the rows
/// of the others could vanish. But two members that read the clock must read the same.
bool RefreshSet::is_ahead(const Member &member) const {
    auto reads_now = [](const Member &m) { return m.compiled->circuit().is_polled(); };
    return request_.initiator == Initiator::Writer && reads_now(member) && member.state.data_snapshot &&
           member.state.data_snapshot->time > now_.time && std::ranges::count_if(members_, reads_now) == 1;
}

/// An upstream table may just have made some. Any other change is not known to be in the snapshot.
void RefreshSet::take_new_partitions(Member &member) const {
    const Compiled &before = *member.compiled;
    auto has_grown = [&](const plan::Source &source) {
        return before.upstream.contains(source.table) &&
               !std::ranges::equal(source.tables, holders_of_rows(source.table));
    };
    if (std::ranges::none_of(before.circuit().sources, has_grown))
        return;
    if (member.is_refreshed) {
        subscribe_to_sources(compile(member.table));
        enlist(compile(member.table));
    }
    member.compiled = &compile(member.table);
    // Their capture has begun after our snapshot, but nobody else can have written to them.
    for (const Partition &partition : member.compiled->partitions)
        if (!find_partition(before.partitions, partition) && partition.capture != 0 &&
            CheckRelationOidLockedByMe(partition.table, AccessExclusiveLock, false))
            feed::start_retention(partition.table, feed::committed_frontier(GetActiveSnapshot()));
    Partitions others = member.compiled->partitions.copy();
    others.keep_if([&](const Partition &each) {
        return find_partition(before.partitions, each) || !before.upstream.contains(stream_table_of(each.table));
    });
    if (member.compiled->fingerprint != before.fingerprint || !std::ranges::equal(others, before.partitions))
        pg::snapshot_too_old("A source has gained or lost a partition during the refresh.");
}

Outcome RefreshSet::run() {
    Outcome outcome;
    for (Member &member : members_) {
        take_new_partitions(member);
        if (!member.is_refreshed)
            continue;
        request_.working_on = member.table;
        pg::begin_progress(pg::Progress::Work::Refresh, member.table);
        DataSnapshot data_snapshot = data_snapshot_of(member);
        Finished refresh = update(*member.compiled, member.state, member.demand, request_.graph, request_.initiator,
                                  is_ahead(member), *member.is_now ? snapshot_time_ : data_snapshot.time);
        if (refresh.keeps_clock)
            now_.time = data_snapshot.time = member.state.data_snapshot->time;
        if (!member.compiled->is_as_planned(member.state))
            pg::snapshot_too_old("A source has gained or lost a partition during the refresh.");
        refresh.data_snapshot = data_snapshot;
        if (request_.initiator != Initiator::Manual && refresh.outcome.action == Action::NoData &&
            !refresh.has_frozen && !member.state.last_error && member.state.collation_versions &&
            (!refresh.due_at || refresh.due_at == member.state.due_at)) {
            // Nothing is stored, but later members must see that the rows are those of this moment too.
            member.state.data_snapshot = data_snapshot;
            tidy_subscriptions(*member.compiled);
        } else {
            finalize(*member.compiled, member.state, refresh, request_.initiator);
            // Neither a writer nor one who has forbidden FULL is to wait for a rebuild.
            if (request_.initiator != Initiator::Writer && !request_.afterwards &&
                !(request_.graph && request_.graph->forbids_full) &&
                !(member.compiled->horizon && !has_written_to_sources(*member.compiled, refresh) &&
                  release_frozen_state(*member.compiled, member.state)))
                review_tuning(*member.compiled, member.state, refresh);
        }
        if (request_.graph)
            request_.graph->report(member.table, refresh);
        outcome = refresh.outcome;
    }
    pg::see_own_writes();
    if (request_.afterwards)
        request_.afterwards(request_, *members_.back().compiled);
    return outcome;
}

/// The server's planner takes a source's partitions as they are at the moment, whatever the circuit's are.
std::optional<Outcome> RefreshSet::try_run() {
    auto reads_family = [](const Member &member) {
        return std::ranges::any_of(member.compiled->circuit().sources, &plan::Source::with_children);
    };
    if (std::ranges::none_of(members_, reads_family))
        return run();
    std::optional<Outcome> outcome;
    ErrorData *error = pg::attempt([&] { outcome = run(); });
    for (const Member &member : error ? members_ : pg::Vector<Member>())
        if (!member.compiled->is_as_planned(member.state)) {
            member.compiled->is_current = false;
            error = nullptr;
        }
    if (error)
        ReThrowError(error);
    return outcome;
}

void describe_refresh(void *request) {
    Oid table = IsTransactionState() ? static_cast<Request *>(request)->working_on : InvalidOid;
    Oid replaced = OidIsValid(table) ? pg::replaced_by(table) : InvalidOid;
    if (const char *name = OidIsValid(table) ? get_rel_name(OidIsValid(replaced) ? replaced : table) : nullptr)
        errcontext("refresh of stream table \"%s\"", name);
}

} // namespace

Outcome refresh(Request &request) {
    MemoryContext context = pg::make_context("trickle refresh");
    ErrorContextCallback description{error_context_stack, describe_refresh, &request};
    error_context_stack = &description;
    pg::begin_progress(pg::Progress::Work::Refresh, request.table);
    Outcome outcome = pg::in_context(context, [&] {
        for (int attempts = 1;; attempts++) {
            if (attempts > max_attempts)
                pg::snapshot_too_old("The partitions of a source kept changing during the refresh.");
            RefreshSet set(request);
            set.begin();
            std::optional<Outcome> done;
            // A function in a query must see the rows that the feed tells of.
            with_stored_reads([&] { done = set.try_run(); });
            PopActiveSnapshot();
            if (done)
                return *done;
        }
    });
    pg::end_progress();
    error_context_stack = description.previous;
    outcome.reason = outcome.reason ? pstrdup(outcome.reason) : nullptr;
    MemoryContextDelete(context);
    return outcome;
}

Outcome refresh_for_user(Oid table, bool force_full, bool with_upstream) {
    require_writable("refresh_stream_table()");
    require_operator(get_definition(table));
    Request request{table, with_upstream ? Upstream::All : Upstream::None};
    if (force_full)
        request.demand = {Action::Full, "force_full was set"};
    return sees_only_commits() ? refresh_on_record(request) : refresh(request);
}

void require_latest_refresh(Oid table) {
    std::optional<State> seen = find_state(table, GetActiveSnapshot());
    if (!seen || seen->refresh_count != get_state(table).refresh_count)
        pg::snapshot_too_old(
            psprintf("Stream table \"%s\" was refreshed after this snapshot was taken.", get_rel_name(table)));
}

void require_writable(const char *function) {
    PreventCommandIfReadOnly(function);
    PreventCommandIfParallelMode(function);
    end_restore();
    // This also keeps a query or a trigger from starting a refresh in the middle of one.
    if (InSecurityRestrictedOperation())
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("cannot call %s within a security-restricted operation", function),
                errhint("Call it outside refreshes, index expressions and maintenance commands."));
    // For the same reason, no other call of ours is under way.
    free_evicted_plans();
}

} // namespace trickle::table
