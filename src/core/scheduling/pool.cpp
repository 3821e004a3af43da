#include "core/scheduling/pool.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

namespace trickle::core {

namespace {

using State = Pool::Worker::State;
using Order = Pool::Worker::Order;

/// How often to look whether a task is stuck behind another.
constexpr Microseconds tick = 50 * millisecond;
/// How long a worker is safe from other databases, unless it has nothing to lose.
constexpr Microseconds turn = 200 * millisecond;
constexpr Microseconds patience_with_slow_tasks = 250 * millisecond;
/// A worker that takes longer to start is waiting for a lock on its database.
constexpr Microseconds patience_with_start = second;
/// By pace: how long a slow task waits before it is tried as a quick one.
constexpr Microseconds wait_for_trial[] = {0, Pool::slow_after, 20 * second};
/// How long a worker with no task is kept for its cached plans. The last of a database is kept longer.
constexpr Microseconds spare_life = 10 * second, last_life = 600 * second;

// By affinity.
constexpr Microseconds patience_with_worker[] = {tick, tick, Pool::slow_after, Pool::never};
constexpr int weights[] = {1, 2, 8, 1000};

bool is_counted(const Pool::Worker &worker) {
    return worker.state != State::Free && worker.database != 0;
}

bool is_staying(const Pool::Worker &worker) {
    return is_counted(worker) && (worker.order == Order::Stay || worker.order == Order::Start);
}

bool is_available(const Pool::Worker &worker) {
    return is_staying(worker) && worker.state == State::Idle && !worker.has_due_task;
}

} // namespace

template <class Is>
int Pool::count(Is is) noexcept {
    return static_cast<int>(std::ranges::count_if(workers(), is));
}

template <class Is, class Cost>
Pool::Worker *Pool::cheapest(Is is, Cost cost) noexcept {
    Worker *best = nullptr;
    for (Worker &worker : workers())
        if (is(worker) && (best == nullptr || cost(worker) < cost(*best)))
            best = &worker;
    return best;
}

int Pool::add(const Task &task) noexcept {
    auto index = static_cast<std::size_t>(std::ranges::find(tasks(), false, &Task::is_used) - tasks().begin());
    if (index == max_tasks)
        return nobody;
    tasks_[index] = task;
    tasks_[index].is_used = true;
    task_count_ = std::max(task_count_, index + 1);
    return static_cast<int>(index);
}

bool Pool::is_slow(const Worker &worker) const noexcept {
    if (!is_counted(worker) || worker.is_exclusive || worker.order == Order::Stop)
        return false;
    if (worker.state == State::Busy)
        return tasks_[worker.task].pace != Pace::Quick || now_ - worker.since > slow_after;
    return worker.has_due_task && std::ranges::any_of(std::span(tasks_.data(), task_count_), [&](const Task &task) {
               return task.worker == &worker - workers_.data() && task.pace != Pace::Quick && task.due_at <= now_;
           });
}

/// How many workers are busy for the role.
int Pool::share_of(std::uint32_t role) noexcept {
    return count([&](const Worker &worker) {
        return role != 0 && worker.state == State::Busy && tasks_[worker.task].role == role;
    });
}

/// How many more slow tasks may run. Negative if too many do.
int Pool::slow_room() noexcept {
    int shared =
        std::min(size_, limit_) - count([](const Worker &worker) { return is_counted(worker) && worker.is_exclusive; });
    return std::max(1, shared - 1) - count([&](const Worker &worker) { return is_slow(worker); });
}

/// The tasks that are due and have no worker, or are stuck behind another, in the order in which they get a place.
std::span<int> Pool::list_waiting() noexcept {
    std::size_t found = 0;
    for (Task &task : tasks()) {
        task.is_starved = false;
        if (!task.is_used)
            continue;
        Worker *own = task.worker == nobody ? nullptr : &workers_[task.worker];
        bool is_due = !task.is_running && task.due_at <= now_;
        if (own) {
            wake_at_ = own->weight > 0 || (own->state == State::Busy && is_counted(*own))
                           ? std::min(wake_at_, now_ + tick)
                           : wake_at_;
            own->weight += weights[static_cast<int>(task.affinity)];
            own->has_due_task |= is_due;
        }
        if (is_due && (!own || (own->state == State::Busy &&
                                now_ - task.due_at >= patience_with_worker[static_cast<int>(task.affinity)])))
            waiting_[found++] = static_cast<int>(&task - tasks_.data());
        else if (!own)
            wake_at_ = std::min(wake_at_, task.due_at);
    }
    // A role that has a worker already lets others go first, for a while.
    auto rank = [&](int index) { return tasks_[index].due_at + (share_of(tasks_[index].role) > 0 ? second : 0); };
    std::span<int> waiting(waiting_.data(), found);
    std::ranges::sort(waiting, {}, rank);
    return waiting;
}

void Pool::assign(Task &task, Worker &worker) noexcept {
    task.worker = static_cast<int>(&worker - workers_.data());
    worker.weight += weights[static_cast<int>(task.affinity)];
    worker.has_due_task = true;
    // Whoever submitted it may have another.
    wake_at_ = now_;
}

bool Pool::start_worker(Task &task, int extra) noexcept {
    auto index =
        static_cast<std::size_t>(std::ranges::find(workers(), State::Free, &Worker::state) - workers().begin());
    if (index == max_workers || count(is_counted) >= (task.database == 0 ? limit_ : std::min(size_ + extra, limit_)))
        return false;
    worker_count_ = std::max(worker_count_, index + 1);
    workers_[index] = {State::Starting, Order::Start, task.database, task.affinity == Affinity::Exclusive,
                       nobody,          now_,         now_};
    assign(task, workers_[index]);
    return true;
}

/// Whether the task is slow, and slow tasks have all the room that they may.
bool Pool::must_wait(Task &task) noexcept {
    if (task.pace == Pace::Quick || task.affinity == Affinity::Exclusive || slow_room() > 0)
        return false;
    if (share_of(task.role) > 0 || now_ - task.due_at < wait_for_trial[static_cast<int>(task.pace)])
        return true;
    task.pace = Pace::Quick;
    task.due_at = now_;
    return false;
}

/// Returns false if the pool has no place for it.
bool Pool::place(Task &task) noexcept {
    Worker *idle = cheapest(
        [&](const Worker &worker) {
            return is_available(worker) && worker.database == task.database && !worker.is_exclusive &&
                   task.affinity != Affinity::Exclusive;
        },
        [](const Worker &worker) { return worker.weight; });
    if (idle && idle->weight == 0)
        return assign(task, *idle), true;
    // One at a time, since a command that has the database to itself keeps each at the door.
    if (!idle && count([&](const Worker &worker) {
                     return worker.state == State::Starting && worker.database == task.database;
                 }) > 0)
        return true;
    if (start_worker(task, 0))
        return true;
    if (idle)
        return assign(task, *idle), true;
    return task.blocks_worker && start_worker(task, 1);
}

/// Stops the newest slow task of the role that has the most workers, if that has so many. It spares the oldest of all,
/// so each comes to end.
bool Pool::stop_slow_task(int least_share) noexcept {
    auto is_at_slow_work = [&](const Worker &worker) { return worker.state == State::Busy && is_slow(worker); };
    auto share = [&](const Worker &worker) { return std::max(1, share_of(tasks_[worker.task].role)); };
    const Worker *oldest = cheapest(is_at_slow_work, [](const Worker &worker) { return worker.since; });
    Worker *victim = cheapest(
        [&](const Worker &worker) {
            return &worker != oldest && is_staying(worker) && is_at_slow_work(worker) && share(worker) >= least_share;
        },
        [&](const Worker &worker) { return std::pair(-share(worker), -worker.since); });
    if (victim) {
        victim->order = Order::Stop;
        tasks_[victim->task].pace = Pace::VerySlow;
    }
    return victim != nullptr;
}

bool Pool::stop_stuck_worker() noexcept {
    Worker *victim = cheapest(
        [&](const Worker &worker) {
            return is_staying(worker) && worker.state == State::Starting && now_ - worker.since > patience_with_start;
        },
        [](const Worker &worker) { return worker.since; });
    if (victim)
        victim->order = Order::Stop;
    return victim != nullptr;
}

void Pool::make_room(const Task &task) noexcept {
    bool is_exclusive = task.affinity == Affinity::Exclusive;
    auto workers_in = [&](std::uint32_t database) {
        return count([&](const Worker &worker) {
            return is_staying(worker) && worker.database == database && !worker.is_exclusive && !is_slow(worker);
        });
    };
    int own = is_exclusive ? 0 : workers_in(task.database);
    // A database that has a quick worker takes only from one that has more, or what has lain unused.
    auto may_leave = [&](const Worker &worker) {
        bool is_empty = is_available(worker) && worker.weight == 0;
        if (!is_staying(worker) || worker.state == State::Starting || is_slow(worker) ||
            (!is_empty && now_ - worker.started_at < turn) ||
            (worker.database == task.database && !is_exclusive && !worker.is_exclusive))
            return false;
        return own == 0 || (!worker.is_exclusive &&
                            (workers_in(worker.database) > own + 1 || (is_empty && now_ - worker.since > second)));
    };
    Worker *victim = cheapest(may_leave, [](const Worker &worker) {
        return std::tuple(worker.is_exclusive, !is_available(worker), worker.weight, worker.since);
    });
    if (own == 0 && (!victim || victim->is_exclusive)) {
        if (stop_stuck_worker())
            return;
        if (slow_room() < 0 && (now_ - task.due_at < patience_with_slow_tasks || stop_slow_task(0)))
            return;
        // Losing its state costs an exclusive task most, and another worker may be about to come free.
        if (now_ - task.due_at < patience_with_slow_tasks)
            return;
    }
    if (victim) {
        victim->order = Order::Leave;
        crowded_until_ = now_ + 60 * second;
    }
}

void Pool::retire_idle() noexcept {
    for (Worker &worker : workers()) {
        if (!is_available(worker))
            continue;
        bool is_last =
            count([&](const Worker &other) { return is_staying(other) && other.database == worker.database; }) == 1;
        Microseconds until = worker.weight > 0 ? never
                                               : worker.since + (worker.is_exclusive ? 0
                                                                 : is_last           ? last_life
                                                                                     : spare_life);
        if (until <= now_ || (count(is_staying) > size_ && now_ - worker.since > turn))
            worker.order = Order::Leave;
        else
            wake_at_ = std::min(wake_at_, count(is_staying) > size_ ? now_ + tick : until);
    }
}

Microseconds Pool::plan(Microseconds now) noexcept {
    now_ = now;
    wake_at_ = never;
    limit_ = now < limited_until_ ? limit_ : max_workers;
    for (Worker &worker : workers()) {
        worker.weight = 0;
        worker.has_due_task = false;
        // It is asked again below, unless its round has turned out slow or the need has passed.
        if (worker.state == State::Busy && worker.order == Order::Leave)
            worker.order = Order::Stay;
    }
    vacancies_ = count(is_counted) - count(is_staying);
    is_full_ = has_slow_waiter_ = false;
    // The database that made room last, since one new worker serves all its tasks.
    std::uint32_t provided_for = 0;
    for (int index : list_waiting()) {
        Task &task = tasks_[index];
        bool waits = must_wait(task);
        if (!waits && place(task))
            continue;
        is_full_ = true;
        has_slow_waiter_ |= waits;
        task.is_starved = !waits && task.affinity != Affinity::Exclusive;
        if (waits && vacancies_ == 0 && now - task.due_at > second)
            vacancies_ += stop_slow_task(share_of(task.role) + 2) ? 1 : 0;
        else if (!waits && std::exchange(provided_for, task.database) != task.database &&
                 std::exchange(vacancies_, std::max(0, vacancies_ - 1)) == 0)
            make_room(task);
    }
    retire_idle();
    return is_full_ ? std::min(wake_at_, now + tick) : wake_at_;
}

void Pool::fail_start(int worker, Microseconds now) noexcept {
    free_worker(worker);
    limit_ = count(is_counted);
    is_locked_out_ = limit_ == 0;
    limited_until_ = now + 2 * tick;
}

void Pool::free_worker(int worker) noexcept {
    for (Task &task : tasks())
        if (task.worker == worker) {
            task.worker = nobody;
            task.is_running = false;
        }
    workers_[worker] = {};
}

Pool::Next Pool::begin_round(int index, Microseconds now) noexcept {
    Worker &worker = workers_[index];
    if (worker.state == State::Starting) {
        worker.state = State::Idle;
        worker.since = now;
        is_locked_out_ &= worker.database == 0;
    }
    Next next;
    for (Task &task : tasks())
        if (task.is_used && !task.is_running && task.due_at < next.wake_at &&
            (task.worker == index || (task.is_starved && task.database == worker.database && !worker.is_exclusive)))
            next = {static_cast<int>(&task - tasks_.data()), task.due_at};
    if (next.wake_at > now)
        return {nobody, next.wake_at};
    Task &task = tasks_[next.task];
    task.worker = index;
    task.is_running = true;
    task.is_starved = task.blocks_worker = false;
    task.due_at = never;
    worker.state = State::Busy;
    worker.task = next.task;
    worker.since = now;
    return next;
}

void Pool::end_round(int index, Microseconds now) noexcept {
    Worker &worker = workers_[index];
    Task &task = tasks_[std::exchange(worker.task, nobody)];
    task.is_running = false;
    task.pace = now - worker.since > slow_after ? Pace::Slow : Pace::Quick;
    // Slow tasks take turns, so one that others wait behind goes to the end of the queue.
    if (task.affinity == Affinity::None || (task.pace != Pace::Quick && has_slow_waiter_ && !worker.is_exclusive))
        task.worker = nobody;
    worker.state = State::Idle;
    worker.since = now;
}

} // namespace trickle::core
