#pragma once

#include "scheduler/process.hpp"

namespace trickle::scheduler {

/// A scheduler's workers. They are started when needed and then kept, with the plans that they have made.
class Pool {
  public:
    Pool(Database &database, int slot);

    /// Tells the agenda of the jobs that have ended.
    void collect(core::Agenda &agenda);
    bool is_idle() const;

    /// A worker with nothing to do, started if need be. Empty if there can be none now.
    std::optional<int> free_worker();
    void assign(int worker, Oid table);

    /// Lets workers go that have not been needed lately. Returns when to call again.
    core::Microseconds trim();
    void dismiss_all();

  private:
    struct Worker {
        BackgroundWorkerHandle *process = nullptr;
        /// Invalid while it has no job.
        Oid table = InvalidOid;
        core::Microseconds idle_since = 0;
    };

    void dismiss(int worker);

    Database &database_;
    int slot_;
    std::array<Worker, max_workers_limit> workers_ = {};
};

} // namespace trickle::scheduler
