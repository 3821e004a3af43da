// How sessions and a database's live worker tell each other where to look. All of it is hints: each side also looks
// by the clock.
#pragma once

#include "worker/task.hpp"

namespace trickle::live {

/// Its news is that it has raised the signals of results.
extern const worker::Kind requerying;
inline constexpr worker::Task requerier(requerying);

void install();

/// Raises unless this server can run the worker.
void require_worker();

/// A count in shared memory, which other things of any database may share by chance.
class Signal {
  public:
    /// Raised by a commit that changes the table, once someone has read it.
    static Signal of_table(Oid table);
    /// Raised for the worker to look at the live query.
    static Signal of_query(const char *name);
    /// Raised by the worker when it has stored something for the result.
    static Signal of_result(int64 id);

    /// Raised after those of any database's results.
    static Signal of_any_result() { return numbered(0); }

    /// For a process that has no database.
    static Signal numbered(uint32 number);
    uint32 number() const;

    uint32 read() const;
    /// Cheaper, for one who has read it before and is woken after it is raised.
    uint32 glance() const;
    void raise() const;

  private:
    friend struct Signals;
    explicit Signal(uint64 hash, Oid database = MyDatabaseId);

    pg_atomic_uint32 *count_;
};

void call_worker_at_commit(const char *live_query);

/// Counts the changes to the catalogs that this process has heard of.
uint64 catalog_changes();

} // namespace trickle::live
