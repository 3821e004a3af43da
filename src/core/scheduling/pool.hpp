// Decides which worker runs which task, and which workers start and end. It is handed the time, and does nothing
// itself.
//
// A worker serves one database, and runs the tasks that are placed on it, a round at a time. There are few workers, so:
// - A task stays with its worker, which has its state, unless that keeps it waiting. Then it moves, and starts afresh.
// - A database that has no worker takes the place of one that is idle, or that has had its turn.
// - Slow tasks leave one worker for quick ones. If tasks that turn out slow have taken that too, a new one is stopped.
// - A task that was slow once may be quick again. So one that has waited, for a role with no worker, is tried as quick.
#pragma once

#include "core/scheduling/schedule.hpp"

#include <array>
#include <cstdint>
#include <span>

namespace trickle::core {

/// How much a task loses when it moves to another worker.
enum class Affinity : std::uint8_t {
    /// It keeps nothing between rounds.
    None,
    Weak,
    Strong,
    /// It never moves, and has its worker to itself.
    Exclusive,
};

/// How a task's last round went.
enum class Pace : std::uint8_t {
    Quick,
    Slow,
    /// It was stopped to make room, or is known to take long.
    VerySlow,
};

/// It has no pointers into itself, and so can live in shared memory.
class Pool {
  public:
    static constexpr Microseconds never = INT64_MAX;
    /// A round that takes longer is slow.
    static constexpr Microseconds slow_after = 500 * millisecond;
    static constexpr int max_tasks = 4096, max_workers = 128, nobody = -1;

    struct Task {
        bool is_used = false;
        /// Zero for none. Such a task is exclusive, and its worker is not counted.
        std::uint32_t database = 0;
        /// Whose work it is. Zero for the extension's own.
        std::uint32_t role = 0;
        Affinity affinity = Affinity::None;
        Pace pace = Pace::Quick;
        /// A worker is waiting for it, so it may have one more than the pool's size.
        bool blocks_worker = false;
        Microseconds due_at = never;

        int worker = nobody;
        bool is_running = false;
        /// It found no place, so any worker of its database may take it.
        bool is_starved = false;
    };

    struct Worker {
        enum class State { Free, Starting, Idle, Busy };
        /// For the launcher to carry out. With Leave, the worker ends once its round is over.
        enum class Order { Stay, Start, Leave, Stop };

        State state = State::Free;
        Order order = Order::Stay;
        std::uint32_t database = 0;
        bool is_exclusive = false;
        /// While it is busy.
        int task = nobody;
        Microseconds started_at = 0;
        /// When it came into its state.
        Microseconds since = 0;

        // Worked out by plan():
        /// What its tasks would lose.
        int weight = 0;
        bool has_due_task = false;
    };

    explicit Pool(int size) noexcept : size_(size) {}

    /// Returns its index, or `nobody` if there is no room.
    int add(const Task &task) noexcept;
    /// Those that have ever been used.
    std::span<Task> tasks() noexcept { return {tasks_.data(), task_count_}; }
    std::span<Worker> workers() noexcept { return {workers_.data(), worker_count_}; }

    /// Places the tasks that are due, and gives orders. Returns when to call it again.
    Microseconds plan(Microseconds now) noexcept;
    /// The server had no room for the worker that was to start.
    void fail_start(int worker, Microseconds now) noexcept;
    /// Its process has ended, so its tasks have no worker.
    void free_worker(int worker) noexcept;

    struct Next {
        int task = nobody;
        Microseconds wake_at = never;
    };
    /// For a worker between rounds: begins that of the task which has been due longest.
    Next begin_round(int worker, Microseconds now) noexcept;
    /// The caller says when the task is next due.
    void end_round(int worker, Microseconds now) noexcept;

    /// Whether some task is waiting for want of a worker.
    bool is_full() const noexcept { return is_full_; }
    /// Whether databases have lately had to take turns.
    bool is_crowded(Microseconds now) const noexcept { return now < crowded_until_; }
    /// Whether there is no worker, and the server has no room for one.
    bool is_locked_out() const noexcept { return is_locked_out_; }

  private:
    template <class Is>
    int count(Is is) noexcept;
    template <class Is, class Cost>
    Worker *cheapest(Is is, Cost cost) noexcept;
    bool is_slow(const Worker &worker) const noexcept;
    int share_of(std::uint32_t role) noexcept;
    int slow_room() noexcept;
    std::span<int> list_waiting() noexcept;
    void assign(Task &task, Worker &worker) noexcept;
    bool start_worker(Task &task, int extra) noexcept;
    bool must_wait(Task &task) noexcept;
    bool place(Task &task) noexcept;
    bool stop_stuck_worker() noexcept;
    void make_room(const Task &task) noexcept;
    bool stop_slow_task(int least_share) noexcept;
    void retire_idle() noexcept;

    int size_;
    /// Less than the size for a moment after the server has had no room.
    int limit_ = max_workers;
    Microseconds limited_until_ = 0;
    Microseconds crowded_until_ = 0;
    bool is_locked_out_ = false;
    bool is_full_ = false;
    bool has_slow_waiter_ = false;
    std::size_t task_count_ = 0;
    std::size_t worker_count_ = 0;
    std::array<Task, max_tasks> tasks_ = {};
    std::array<Worker, max_workers> workers_ = {};

    // Only within plan():
    Microseconds now_ = 0;
    Microseconds wake_at_ = never;
    /// The workers that are leaving, and whose place no task has claimed yet.
    int vacancies_ = 0;
    std::array<int, max_tasks> waiting_ = {};
};

} // namespace trickle::core
