// What the launcher, the workers and those who summon tasks share. All of it is hints: after a crash, a survey of each
// database brings its tasks back. Only this layer includes it.
#pragma once

#include "worker/parcel.hpp"
#include "worker/task.hpp"

extern "C" {
#include "storage/condition_variable.h"
}

namespace trickle::worker {

using core::Pool;

/// What is known of a task, beside its place in the pool.
struct Entry {
    /// Null while it is free.
    const Kind *kind = nullptr;
    Oid database = InvalidOid;
    Oid number = InvalidOid;
    /// Requests are numbered. A round answers those that were made before it began.
    uint64 asked = 0;
    uint64 begun = 0;
    uint64 answered = 0;
    bool is_awaited = false;
    /// A request does not make it due before this, unless somebody waits.
    Microseconds rests_until = 0;
    /// Its last round said so.
    bool is_idle = false;
    /// How often in a row its worker has ended under it.
    int failures = 0;
    /// Tells its latest round from any other, and so whether a worker's state for it is current.
    uint64 round = 0;
    Notes notes = {};
    uint32 progress = 0;
    uint64 news_count = 0;

    bool is_job = false;
    /// Null once it has been abandoned.
    Latch *submitter = nullptr;
    /// The request, and then the answer.
    Parcel parcel = 0;
    enum class End { None, Answered, Died, Stopped } end = End::None;
};

struct Process {
    /// Zero until it has started, and once it has let go of all that it held.
    pid_t pid;
    Latch *latch;
};

struct Shared {
    /// Guards all the rest.
    LWLock lock;
    Process launcher;
    /// A database has been created, dropped or altered.
    bool have_databases_changed;
    uint64 last_number;
    Pool pool;
    // These have the same indexes as the pool's tasks and workers.
    std::array<Entry, Pool::max_tasks> entries;
    std::array<ConditionVariable, Pool::max_tasks> round_ended;
    std::array<Process, Pool::max_workers> processes;
};

/// Null unless the library was preloaded.
inline Shared *shared = nullptr;
inline pg::Vector<const Kind *> kinds;
/// In a worker: the index of the task that it is running.
inline int running_task = Pool::nobody;
extern const Kind survey;

/// `work` must be short.
template <class Work>
auto locked(Work work, LWLockMode mode = LW_EXCLUSIVE) {
    LWLockAcquire(&shared->lock, mode);
    if constexpr (std::is_void_v<decltype(work())>) {
        work();
        LWLockRelease(&shared->lock);
    } else {
        auto result = work();
        LWLockRelease(&shared->lock);
        return result;
    }
}

inline void wake(const Process &process) {
    if (Latch *latch = process.latch)
        SetLatch(latch);
}

/// Shows this process there until it exits.
void enter(Process &process);

// The caller of these holds the lock.

/// Wakes whoever has to learn that the task is due sooner.
void bring_forward(int task, Microseconds time);
void request_round(int task, bool is_awaited);
void end_job(int task, Entry::End end);
void remove_task(int task);

/// Starts a worker. Its argument is its index, or with no pool its database. Null if the server has no room.
BackgroundWorkerHandle *start_process(const char *name, Oid argument, uint64 extra);

} // namespace trickle::worker
