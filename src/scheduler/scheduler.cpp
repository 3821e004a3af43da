// One database's scheduler: it turns commits and the clock into jobs for its pool.
#include "feed/drain.hpp"
#include "feed/janitor.hpp"
#include "feed/method.hpp"
#include "pg/fence.hpp"
#include "scheduler/job.hpp"
#include "scheduler/pool.hpp"
#include "scheduler/service.hpp"
#include "table/definition.hpp"
#include "table/restore.hpp"
#include "table/state.hpp"
#include "pg/audit.hpp"

namespace trickle::scheduler {

namespace {

/// DDL can change a result with no captured write, so now and then every table is looked at. That writes nothing.
constexpr core::Microseconds recheck_period = 5 * core::second;
/// Many tables take turns, so that one that is written to does not queue behind them all.
constexpr int rechecked_at_once = 100;

constexpr core::Microseconds chore_period = 60 * core::second;

core::Zone::Offsets zone_offsets(const void *rules, int64_t time) noexcept {
    pg_time_t at = time, boundary;
    long before, after;
    int is_summer_before, is_summer_after;
    int found = pg_next_dst_boundary(&at, &before, &is_summer_before, &boundary, &after, &is_summer_after,
                                     static_cast<const pg_tz *>(rules));
    return found > 0 ? core::Zone::Offsets{before, boundary, after} : core::Zone::Offsets{found == 0 ? before : 0};
}

/// The tables that may be refreshed, and what wakes them.
struct Timetable {
    MemoryContext context = nullptr;
    pg::Vector<core::Agenda::Table> tables;
    /// For each table, the sources that it subscribes to.
    pg::Vector<pg::Vector<Oid>> sources;
    core::Agenda *agenda = nullptr;

    void read_catalog(const core::Agenda *previous);
    bool has_timed_table() const {
        return std::any_of(tables.begin(), tables.end(),
                           [](const core::Agenda::Table &t) { return t.schedule.is_timed(); });
    }
};

void Timetable::read_catalog(const core::Agenda *previous) {
    pg::Vector<Oid> all, deferred, schedulable;
    pg::Vector<table::Definition> definitions =
        pg::is_usable() ? table::all_definitions() : pg::Vector<table::Definition>();
    for (const table::Definition &definition : definitions) {
        all.push_back(definition.table);
        if (definition.mode != table::RefreshMode::Immediate)
            deferred.push_back(definition.table);
    }
    for (const table::Definition &definition : definitions) {
        // A table that was dropped a moment ago has no state.
        std::optional<table::State> state = table::find_state(definition.table);
        if (!state || !definition.is_schedulable())
            continue;
        pg::Vector<Oid> &own = sources.push_back({});
        pg::Vector<feed::Subscription> subscriptions = feed::subscriptions_of(definition.table);
        // A writer leaves nothing to do for an IMMEDIATE table, and looking would hold up the next one.
        for (const feed::Subscription &subscription : subscriptions)
            if (definition.mode != table::RefreshMode::Immediate || deferred.contains(subscription.source))
                own.push_back(subscription.source);
        const pg_tz *zone = pg_tzset(definition.setting("TimeZone"));
        schedulable.push_back(definition.table);
        tables.push_back(
            {.id = definition.table,
             .schedule = definition.parsed_schedule(),
             .zone = {zone ? zone_offsets : nullptr, zone},
             .data_timestamp = state->moment ? std::optional(pg::unix_time(state->moment->time)) : std::nullopt,
             .polled = state->is_polled,
             .follows_one_table =
                 subscriptions.size() == 1 && all.contains(subscriptions[0].source) && !state->is_polled});
    }

    pg::Vector<core::Edge> edges;
    for (std::size_t downstream = 0; const pg::Vector<Oid> &own : sources) {
        for (Oid source : own)
            if (int upstream = schedulable.index_of(source); upstream < schedulable.size())
                edges.push_back({static_cast<std::size_t>(upstream), downstream});
        downstream++;
    }
    core::Memory &memory = pg::arena();
    agenda = pg::make_core<core::Agenda>(memory, tables.span(), edges.span(), previous, now(), memory);
}

class Scheduler {
  public:
    Scheduler(Database &database, int slot) : database_(database), pool_(database, slot) {}

    /// Returns when to come back; empty when there is no work left, now or later.
    std::optional<core::Microseconds> step();
    Pool &pool() { return pool_; }

  private:
    void reload();
    void do_chores();
    void notice_changes();
    void start(std::size_t index);

    Database &database_;
    Pool pool_;
    Timetable timetable_;
    core::Microseconds recheck_at_ = 0;
    int recheck_turn_ = 0;
    core::Microseconds chores_at_ = 0;
};

void Scheduler::reload() {
    Timetable fresh;
    fresh.context = pg::make_context("trickle timetable", TopMemoryContext);
    pg::in_transaction([&] { pg::in_context(fresh.context, [&] { fresh.read_catalog(timetable_.agenda); }); });
    if (MemoryContext old = std::exchange(timetable_, fresh).context)
        MemoryContextDelete(old);
}

/// What an upgrade, a lost slot or a lack of background workers may have left undone.
void Scheduler::do_chores() {
    bool is_first = std::exchange(chores_at_, now() + chore_period) == 0;
    MemoryContext scratch = pg::make_context("trickle chores");
    pg::in_context(scratch, [&] {
        pg::try_transaction([&] {
            if (feed::can_decode() && feed::is_wal_wanted())
                feed::start_decoder(MyDatabaseId);
            if (is_first)
                pg::report_other_version(WARNING);
            if (is_first && pg::is_usable())
                table::guard_all();
            if (pg::is_usable())
                pg::prune_audit_log_if_old();
        });
        summon_services();
    });
    MemoryContextDelete(scratch);
    if (!is_first && !pg::start_for_database("janitor", MyDatabaseId))
        feed::tidy();
}

void Scheduler::notice_changes() {
    bool rechecks_all = pg_atomic_exchange_u32(&database_.recheck, 0) != 0, is_time = now() >= recheck_at_;
    if (is_time) {
        recheck_at_ = now() + recheck_period;
        recheck_turn_ = (recheck_turn_ + 1) % (std::max(0, timetable_.tables.size() - 1) / rechecked_at_once + 1);
    }
    for (int i = 0; i < timetable_.tables.size(); i++) {
        const pg::Vector<Oid> &sources = timetable_.sources[i];
        if (rechecks_all || (is_time && i / rechecked_at_once == recheck_turn_) ||
            std::any_of(sources.begin(), sources.end(), [&](Oid source) { return database_.changed.test(source); }))
            timetable_.agenda->mark_changed(i);
    }
}

/// Clears the bits of the job's tables, so that the next commit wakes us, after telling their other readers.
void Scheduler::start(std::size_t index) {
    core::Agenda &agenda = *timetable_.agenda;
    agenda.start(index, now());
    auto job = timetable_.tables[static_cast<int>(index)].id;
    for (int member = 0; member < timetable_.tables.size(); member++)
        for (Oid source : agenda.is_in_job(member, job) ? timetable_.sources[member] : pg::Vector<Oid>())
            if (database_.changed.clear(source))
                for (int reader = 0; reader < timetable_.tables.size(); reader++)
                    for (Oid other : timetable_.sources[reader])
                        if (ChangeBits::collide(source, other) && !agenda.is_in_job(reader, job))
                            agenda.mark_changed(reader);
}

std::optional<core::Microseconds> Scheduler::step() {
    if (now() >= chores_at_)
        do_chores();
    if (pg_atomic_exchange_u32(&database_.reload, 0) != 0 || timetable_.agenda == nullptr)
        reload();
    core::Agenda &agenda = *timetable_.agenda;
    // Jobs first: what a job changed is in the bits by the time that it is seen to have ended.
    pool_.collect(agenda);
    notice_changes();
    if (!timetable_.has_timed_table() && pool_.is_idle())
        return std::nullopt;

    for (;;) {
        core::Agenda::Next next = agenda.next(now());
        std::optional<int> worker = next.ready ? pool_.free_worker() : std::nullopt;
        if (!next.ready || (!worker && !pool_.is_idle()))
            return std::min({next.wake_at, recheck_at_, pool_.trim()});
        Oid table = timetable_.tables[static_cast<int>(*next.ready)].id;
        start(*next.ready);
        if (worker) {
            pool_.assign(*worker, table);
            continue;
        }
        // The server has no room for even one worker, and slow is better than stale.
        core::Agenda::Outcome outcome = run_job(table);
        agenda.finish(table, outcome, now());
        return now();
    }
}

} // namespace

} // namespace trickle::scheduler

extern "C" PGDLLEXPORT void trickle_scheduler_main(Datum) {
    using namespace trickle;
    using namespace trickle::scheduler;
    Assignment assignment = own_assignment();
    Database &database = shared->databases()[assignment.slot];
    enter(database.scheduler);
    pg::connect(assignment.database);

    auto *scheduler = pg::make<Scheduler>(database, assignment.slot);
    before_shmem_exit(
        [](int, Datum pool) { reinterpret_cast<scheduler::Pool *>(DatumGetPointer(pool))->dismiss_all(); },
        PointerGetDatum(&scheduler->pool()));
    while (enabled && pg_atomic_read_u32(&database.oid) == MyDatabaseId) {
        std::optional<core::Microseconds> wake_at = scheduler->step();
        if (!wake_at) {
            with_mutex([&] { database.has_no_work = true; });
            return;
        }
        pg::sleep_until(*wake_at);
    }
}
