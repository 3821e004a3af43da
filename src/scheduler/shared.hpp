// What the launcher, schedulers, workers and committing backends share. All of it is hints: a scheduler that
// starts afresh takes every table for changed.
#pragma once

#include "core/agenda.hpp"
#include "pg/shared_memory.hpp"

namespace trickle::scheduler {

/// trickle.enabled
extern bool enabled;
/// trickle.max_workers
extern int max_workers;
inline constexpr int max_workers_limit = 32;

/// A background process, as others see it. Guarded by the shared mutex.
struct Presence {
    pid_t pid;
    Latch *latch;
};

/// Where a scheduler and one of its workers pass a job back and forth.
struct Mailbox {
    enum class Status { Idle, Assigned, Finished };

    Presence worker;
    Status status;
    Oid table;
    core::Agenda::Outcome outcome;
    /// Tells the worker that was started for it from a straggler of an earlier scheduler.
    uint32 ticket;
};

/// One bit for each hash of a table's OID: set when a commit changes the table, cleared when its readers refresh.
/// A set bit wakes nobody, so a stream of commits costs the writers next to nothing.
class ChangeBits {
  public:
    void init();
    /// Returns whether the bit was clear.
    bool set(Oid table);
    bool test(Oid table);
    /// Returns whether the bit was set.
    bool clear(Oid table);
    static bool collide(Oid a, Oid b) { return a % bit_count == b % bit_count; }

  private:
    static constexpr uint32 bit_count = 8192;
    pg_atomic_uint32 &word(Oid table) { return words_[table % bit_count / 32]; }
    static uint32 mask(Oid table) { return 1U << (table % 32); }

    pg_atomic_uint32 words_[bit_count / 32];
};

struct Database {
    /// Invalid while the slot is free. Only the launcher writes it.
    pg_atomic_uint32 oid;
    Presence scheduler;
    /// Its scheduler ended because nothing is scheduled there, not by accident.
    bool has_no_work;
    /// The definitions must be read again.
    pg_atomic_uint32 reload;
    /// Any table may have changed.
    pg_atomic_uint32 recheck;
    ChangeBits changed;
    /// Counted, then broadcast, after each job.
    pg_atomic_uint32 jobs_done;
    ConditionVariable refreshed;
    Mailbox mailboxes[max_workers_limit];
};

struct Shared {
    slock_t mutex;
    Presence launcher;
    /// Some database wants a scheduler, and the server has no room for it.
    bool is_full;
    uint32 last_ticket;
    /// Databases that may need a scheduler. A count past the end of the list stands for all of them.
    int request_count;
    Oid requests[32];

    /// As many as there can be background workers.
    std::span<Database> databases() {
        return {reinterpret_cast<Database *>(this + 1), static_cast<std::size_t>(max_worker_processes)};
    }
};

/// Null unless the library was preloaded.
extern Shared *shared;

void request_shared_memory();

/// Null if the database has no scheduler.
Database *find_database(Oid oid);

template <class Work>
auto with_mutex(Work work) {
    return pg::with_spinlock(shared->mutex, work);
}

void wake(const Presence &process);
/// Asks the launcher to look at a database again; with InvalidOid, only for new databases.
void request_scheduler(Oid database);

} // namespace trickle::scheduler
