#include "scheduler/scheduler.hpp"

#include "scheduler/shared.hpp"
#include "scheduler/timetable.hpp"
#include "pg/session/locks.hpp"
#include "scheduler/routers.hpp"

namespace trickle::scheduler {

namespace {

using core::Agenda;
using core::Microseconds;
using pg::now;

/// DDL can change a result with no captured write, so now and then every table is looked at. That writes nothing.
constexpr Microseconds recheck_period = 5 * core::second;
/// While databases take turns at the workers, one that has had no DDL is looked at less often.
constexpr Microseconds crowded_recheck_period = 60 * core::second;
/// Many tables take turns, so that one that is written to does not queue behind them all.
constexpr int rechecked_at_once = 100;

/// One database's. It lives in a context of its own.
class Scheduler {
  public:
    explicit Scheduler(Database &database) : database_(database), oid_(database.oid) {}
    void destroy() const { MemoryContextDelete(context_); }

    /// Returns when to come back; empty when there is no work left, now or later.
    std::optional<Microseconds> step();
    bool has_slow_job() const {
        return std::ranges::any_of(jobs_, [](const Job &job) { return now() - job.since > core::Pool::slow_after; });
    }

  private:
    struct Job {
        worker::Task task;
        Oid table;
        Agenda::Lane lane;
        Microseconds since = now();
    };

    void load(std::string_view packed);
    void tell_routers(Oid job);
    bool collect();
    void notice_changes();
    pg::Vector<Agenda::Lane> full_lanes() const;
    void clear_bit(Oid source, Oid job);
    void start(std::size_t index);
    Microseconds start_routers();

    MemoryContext context_ = CurrentMemoryContext;
    Database &database_;
    Oid oid_;
    MemoryContext timetable_context_ = nullptr;
    Timetable timetable_;
    Agenda *agenda_ = nullptr;
    pg::Vector<Job> jobs_;
    pg::Vector<Router> routers_;
    /// The tables whose last job was stopped to make room.
    pg::Vector<Oid> stopped_;
    int known_full_lanes_ = 0;
    Microseconds wake_at_ = 0;
    Microseconds recheck_at_ = 0;
    Microseconds rechecked_at_ = 0;
    int recheck_turn_ = 0;
};

/// By the index of their databases in shared memory.
std::array<Scheduler *, max_databases> schedulers = {};

void Scheduler::load(std::string_view packed) {
    MemoryContext fresh = pg::make_context("trickle timetable", context_);
    pg::in_context(fresh, [&] {
        timetable_ = Timetable::unpack(packed);
        agenda_ = timetable_.make_agenda(agenda_);
        routers_ = routers_for(timetable_, routers_);
    });
    if (MemoryContext old = std::exchange(timetable_context_, fresh))
        MemoryContextDelete(old);
    // Every table counts as changed now.
    recheck_at_ = now() + recheck_period;
    rechecked_at_ = now();
}

/// That the job of this table has ended.
void Scheduler::tell_routers(Oid job) {
    for (int member = 0; member < timetable_.tables.size() && !routers_.empty(); member++)
        for (Router &router : agenda_->is_in_job(member, job) ? routers_ : pg::Vector<Router>())
            if ((router.has_stragglers || router.is_running) && timetable_.routed[member].contains(router.source))
                router.note_refresh();
}

/// Tells the agenda of the jobs that have ended. Returns whether there were any.
bool Scheduler::collect() {
    int before = jobs_.size();
    jobs_.keep_if([&](const Job &job) {
        std::optional<worker::Task::Result> result = job.task.collect();
        if (!result)
            return true;
        Answer answer = {result->was_stopped ? Agenda::Outcome::Busy : Agenda::Outcome::Failed};
        if (result->answer)
            memcpy(&answer, result->answer->data(), sizeof answer);
        tell_routers(job.table);
        agenda_->finish(job.table, answer.outcome, now(), result->pace != core::Pace::Quick);
        if (answer.sleeps_until)
            agenda_->let_sleep(job.table, *answer.sleeps_until);
        if (result->pace == core::Pace::VerySlow && result->was_stopped)
            pg::in_context(context_, [&] { stopped_.intern(job.table); });
        else
            stopped_.keep_if([&](Oid table) { return table != job.table; });
        return false;
    });
    auto has_ended = [&](Router &router) { return router.collect(oid_, timetable_, *agenda_); };
    return std::ranges::count_if(routers_, has_ended) > 0 || jobs_.size() < before;
}

void Scheduler::notice_changes() {
    bool rechecks_all = pg_atomic_exchange_u32(&database_.recheck, 0) != 0, is_time = false;
    if (now() >= recheck_at_) {
        recheck_at_ = now() + recheck_period;
        is_time = recheck_turn_ > 0 || pg_atomic_exchange_u32(&database_.has_had_ddl, 0) != 0 ||
                  !worker::is_crowded() || now() > rechecked_at_ + crowded_recheck_period;
        rechecked_at_ = is_time ? now() : rechecked_at_;
    }
    for (int i = 0; i < timetable_.tables.size(); i++)
        if (rechecks_all || (is_time && i / rechecked_at_once == recheck_turn_) ||
            std::ranges::any_of(timetable_.sources[i], [&](Oid source) { return database_.changed.test(source); }))
            agenda_->mark_changed(i);
    if (is_time)
        recheck_turn_ = (recheck_turn_ + 1) % (std::max(0, timetable_.tables.size() - 1) / rechecked_at_once + 1);
}

/// A lane has at most one job that waits for a worker, so that the pool's queue is fair to all owners.
pg::Vector<Agenda::Lane> Scheduler::full_lanes() const {
    pg::Vector<Agenda::Lane> full;
    for (const Job &job : jobs_)
        if (std::ranges::count(jobs_, job.lane.owner, [](const Job &each) { return each.lane.owner; }) >= max_workers)
            full.append(std::array{Agenda::Lane{job.lane.owner, false}, Agenda::Lane{job.lane.owner, true}});
        else if (!job.task.status().is_placed)
            full.push_back(job.lane);
    return full;
}

/// So that the next commit wakes us. It first tells the readers, but for those in the job of this table.
void Scheduler::clear_bit(Oid source, Oid job) {
    if (!database_.changed.clear(source))
        return;
    for (Router &router : routers_)
        router.has_changes |= ChangeBits::collide(source, router.source);
    for (int reader = 0; reader < timetable_.tables.size(); reader++)
        for (Oid other : timetable_.sources[reader])
            if (ChangeBits::collide(source, other) && !agenda_->is_in_job(reader, job))
                agenda_->mark_changed(reader);
}

/// Returns when the next is due.
Microseconds Scheduler::start_routers() {
    Microseconds wake_at = worker::never;
    for (Router &router : routers_) {
        router.has_changes |= database_.changed.test(router.source);
        if (router.due_at() <= now()) {
            clear_bit(router.source, InvalidOid);
            router.start(oid_);
        }
    }
    for (const Router &router : routers_)
        wake_at = std::min(wake_at, router.due_at());
    return wake_at;
}

void Scheduler::start(std::size_t index) {
    Oid table = timetable_.tables[static_cast<int>(index)].id;
    agenda_->start(index, now());
    for (int member = 0; member < timetable_.tables.size(); member++)
        for (Oid source : agenda_->is_in_job(member, table) ? timetable_.sources[member] : pg::Vector<Oid>())
            clear_bit(source, table);
    Job job{worker::Task(refreshing, table, oid_), table, agenda_->lane_of(index)};
    core::Pace pace = stopped_.contains(table) ? core::Pace::VerySlow
                      : job.lane.is_slow       ? core::Pace::Slow
                                               : core::Pace::Quick;
    if (job.task.submit({}, job.lane.owner, pace))
        pg::in_context(context_, [&] { jobs_.push_back(job); });
    else
        agenda_->finish(table, Agenda::Outcome::Busy, now());
}

std::optional<Microseconds> Scheduler::step() {
    bool has_news = pg_atomic_exchange_u32(&database_.has_news, 0) != 0;
    if (std::optional<std::string_view> packed = has_news ? take_timetable(database_) : std::nullopt)
        load(*packed);
    if (agenda_ == nullptr)
        return worker::never;
    // Jobs first: what a job changed is in the bits by the time that it is seen to have ended.
    has_news |= collect();
    if (timetable_.tables.empty() || !worker::is_in_service(oid_))
        return jobs_.empty() && std::ranges::none_of(routers_, &Router::is_running) && release(database_)
                   ? std::nullopt
                   : std::optional(worker::never);
    if (!worker::enabled)
        return wake_at_ = 0, worker::never;
    pg::Vector<Agenda::Lane> full = full_lanes();
    if (!has_news && now() < wake_at_ && full.size() == known_full_lanes_)
        return wake_at_;
    notice_changes();
    for (;; full = full_lanes()) {
        Microseconds routers_at = start_routers();
        Agenda::Next next = agenda_->next(now(), full.span());
        known_full_lanes_ = full.size();
        if (!next.ready)
            return wake_at_ = std::min({next.wake_at, recheck_at_, routers_at});
        start(*next.ready);
    }
}

/// The launcher wakes often while a worker is busy, so this needs no time of its own.
void cancel_refreshes_in_the_way() {
    static Microseconds look_at = 0;
    if (now() < look_at ||
        std::ranges::none_of(schedulers, [](Scheduler *each) { return each && each->has_slow_job(); }))
        return;
    look_at = now() + core::Pool::slow_after;
    for (pid_t blocker : pg::blockers_of(pg::Lock::Impatient))
        worker::terminate_if_running(blocker, refreshing.name);
}

} // namespace

Microseconds schedule_all() {
    cancel_refreshes_in_the_way();
    Microseconds wake_at = worker::never;
    for (int i = 0; Database & database : all_databases()) {
        Scheduler *&own = schedulers[i++];
        if (own == nullptr && OidIsValid(database.oid))
            own = pg::in_context(pg::make_context("trickle scheduler", TopMemoryContext),
                                 [&] { return pg::make<Scheduler>(database); });
        if (std::optional<Microseconds> next = own ? own->step() : worker::never)
            wake_at = std::min(wake_at, *next);
        else
            std::exchange(own, nullptr)->destroy();
    }
    return wake_at;
}

} // namespace trickle::scheduler
