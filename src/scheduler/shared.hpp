// What the scheduler and committing backends share. All of it is hints: a new timetable takes every table for changed.
#pragma once

#include "worker/parcel.hpp"

extern "C" {
#include "storage/condition_variable.h"
}

namespace trickle::scheduler {

/// That have timed schedules.
inline constexpr int max_databases = 1024;

/// One bit for each hash of a table's OID: set when a commit changes the table, cleared when its readers refresh.
/// A set bit wakes nobody, so a stream of commits costs the writers next to nothing.
class ChangeBits {
  public:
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
    /// Invalid while the place is free.
    Oid oid;
    /// A timetable that the scheduler has yet to take.
    worker::Parcel timetable;
    /// Set after anything else here.
    pg_atomic_uint32 has_news;
    /// Any table may have changed.
    pg_atomic_uint32 recheck;
    pg_atomic_uint32 has_had_ddl;
    ChangeBits changed;
    /// Counted, then broadcast, after each job.
    pg_atomic_uint32 jobs_done;
    ConditionVariable refreshed;

    /// Wakes the scheduler.
    void announce();
};

/// Call only while the library is being preloaded.
void request_shared_memory();

std::span<Database> all_databases();
/// Null unless it has a timed schedule.
Database *find_database(Oid oid);

/// Wakes those who wait for a table of the current database to catch up.
void announce_job_done();

/// That of the current database.
void send_timetable(std::string_view packed);
std::optional<std::string_view> take_timetable(Database &database);
/// Frees its place, unless a new timetable has come. Returns whether it has.
bool release(Database &database);

} // namespace trickle::scheduler
