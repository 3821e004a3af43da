// A worker's life: it connects to its database, and runs the rounds that the pool gives it until it is told to leave.
#include "worker/shared.hpp"
#include "pg/session/locks.hpp"

extern "C" {
#include "catalog/pg_authid.h"
}

namespace trickle::worker {

namespace {

using Order = Pool::Worker::Order;

/// So that a stream of commits is dealt with in rounds of many.
constexpr Microseconds pause_between_rounds = 10 * core::millisecond;

/// What this process keeps for a task.
struct Residence {
    int task;
    uint64 round;
    MemoryContext context;
    void *state = nullptr;
};

Round run_round(const Kind &kind, const Run &run) {
    static const Kind *last = nullptr;
    if (std::exchange(last, &kind) != &kind) {
        SetConfigOption("lock_timeout", kind.lock_timeout, PGC_SUSET, PGC_S_OVERRIDE);
        SetConfigOption("synchronous_commit", kind.commits_synchronously ? "on" : "off", PGC_SUSET, PGC_S_OVERRIDE);
    }
    pgstat_report_activity(STATE_RUNNING, kind.name);
    Round round = kind.run(run);
    pg::check_invariant("a round ends outside any transaction, as the role that it began as",
                        [&] { return !IsTransactionOrTransactionBlock() && GetUserId() == BOOTSTRAP_SUPERUSERID; });
    pg::release_session_locks();
    pgstat_report_activity(STATE_IDLE, nullptr);
    return round;
}

class Worker {
  public:
    explicit Worker(int index) : index_(index) {}

    /// Returns when to come back; empty when it is to leave.
    std::optional<Microseconds> step();

  private:
    Residence &residence_for(int task);
    void end_round(int task, const Round &round, Parcel answer);
    void summon_followers(const Entry &leader);

    int index_;
    pg::Vector<Residence> residences_;
};

Residence &Worker::residence_for(int task) {
    Residence *found = std::ranges::find(residences_, task, &Residence::task);
    return found != residences_.end() ? *found : *pg::in_context(TopMemoryContext, [&] {
        return &residences_.push_back({task, 0, pg::make_context("trickle task")});
    });
}

void Worker::summon_followers(const Entry &leader) {
    for (int i = 0; const Pool::Task &task : shared->pool.tasks()) {
        if (task.is_used && shared->entries[i].kind->follows == leader.kind &&
            (task.database == leader.database || task.database == InvalidOid)) {
            request_round(i, false);
            // One with no database spends its life in one round.
            if (task.database == InvalidOid && task.worker != Pool::nobody)
                wake(shared->processes[task.worker]);
        }
        i++;
    }
}

/// The caller holds the lock.
void Worker::end_round(int index, const Round &round, Parcel answer) {
    Entry &entry = shared->entries[index];
    Pool::Task &task = shared->pool.tasks()[index];
    shared->pool.end_round(index_, pg::now());
    entry.answered = entry.begun;
    entry.failures = 0;
    entry.is_idle = round.is_idle;
    entry.rests_until = pg::now() + pause_between_rounds;
    entry.news_count += round.has_news;
    if (round.has_news)
        summon_followers(entry);
    task.due_at = std::min(entry.is_awaited ? task.due_at : std::max(task.due_at, entry.rests_until),
                           round.again_at.value_or(never));
    task.worker = round.again_at ? task.worker : Pool::nobody;
    if (task.worker == Pool::nobody || shared->pool.is_full() || shared->pool.workers()[index_].order != Order::Stay)
        wake(shared->launcher);
    if (task.worker == Pool::nobody)
        entry.notes = {};
    if (entry.is_job) {
        entry.parcel = answer;
        end_job(index, Entry::End::Answered);
    } else if (!round.again_at && task.due_at == never) {
        remove_task(index);
    }
}

std::optional<Microseconds> Worker::step() {
    Entry entry;
    pg::Vector<MemoryContext> stale;
    std::optional<Pool::Next> next = locked([&]() -> std::optional<Pool::Next> {
        const Pool::Worker &own = shared->pool.workers()[index_];
        residences_.keep_if([&](const Residence &each) {
            bool is_current =
                shared->pool.tasks()[each.task].worker == index_ && shared->entries[each.task].round == each.round;
            return is_current || (stale.push_back(each.context), false);
        });
        if (own.order == Order::Leave || own.order == Order::Stop || (own.is_exclusive && !stale.empty()))
            return std::nullopt;
        if (own.state == Pool::Worker::State::Starting)
            wake(shared->launcher);
        Pool::Next found = shared->pool.begin_round(index_, pg::now());
        if (found.task != Pool::nobody) {
            Entry &stored = shared->entries[found.task];
            entry = stored;
            stored.begun = stored.asked;
            stored.is_awaited = false;
            stored.parcel = 0;
            stored.round = residence_for(found.task).round = ++shared->last_number;
        }
        return found;
    });
    if (!next)
        return std::nullopt;
    std::ranges::for_each(stale, MemoryContextDelete);
    if (next->task == Pool::nobody)
        return pgstat_report_stat(false), next->wake_at;

    Residence &residence = residence_for(running_task = next->task);
    Round round = run_round(*entry.kind, {entry.number, entry.asked > entry.begun, entry.is_awaited,
                                          unpack(entry.parcel), residence.context, residence.state});
    Parcel answer = round.answer.empty() ? 0 : pack(round.answer);
    locked([&] { end_round(std::exchange(running_task, Pool::nobody), round, answer); });
    ConditionVariableBroadcast(&shared->round_ended[next->task]);
    pgstat_report_stat(false);
    return 0;
}

/// What is in the way is usually a transaction that is about to end, such as the one that called.
void run_alone(const Kind &kind) {
    void *state = nullptr;
    for (int left = 5; left > 0; left--) {
        Round round = run_round(kind, {InvalidOid, true, false, {}, TopMemoryContext, state});
        if (round.again_at.value_or(never) > pg::now() + idle_period)
            return;
        pg::sleep_until(round.again_at.value_or(0));
    }
}

} // namespace

void enter(Process &process) {
    process = {MyProcPid, MyLatch};
    // As late as can be, so that the server has released its replication slot by then.
    on_shmem_exit([](int, Datum own) { *reinterpret_cast<Process *>(DatumGetPointer(own)) = {}; },
                  PointerGetDatum(&process));
}

} // namespace trickle::worker

extern "C" PGDLLEXPORT void trickle_worker_main(Datum argument) {
    using namespace trickle;
    using namespace trickle::worker;
    uint64 extra;
    memcpy(&extra, MyBgworkerEntry->bgw_extra, sizeof extra);
    if (!has_pool()) {
        pg::connect(DatumGetObjectId(argument));
        return run_alone(*kinds[static_cast<int>(extra)]);
    }
    // Before connecting, so that a command which needs the database to itself can find this process.
    int index = DatumGetInt32(argument);
    core::Pool::Worker own = locked([&] {
        core::Pool::Worker found = shared->pool.workers()[index];
        if (found.started_at == static_cast<Microseconds>(extra))
            enter(shared->processes[index]);
        return found;
    });
    // An earlier launcher started it.
    if (own.started_at != static_cast<Microseconds>(extra))
        return;
    pg::connect(own.database);
    // The server releases these only for a process that ends within a transaction.
    before_shmem_exit([](int, Datum) { pg::release_session_locks(); }, 0);
    Worker worker(index);
    MemoryContext context = pg::make_context("trickle round");
    while (std::optional<Microseconds> wake_at = pg::in_context(context, [&] { return worker.step(); })) {
        MemoryContextReset(context);
        pg::sleep_until(*wake_at);
    }
}
