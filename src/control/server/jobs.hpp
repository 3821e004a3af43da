// The front's jobs in the pool. It has few under way for a database, and slow ones never take all of those places.
#pragma once

#include "control/http_module.hpp"
#include "worker/task.hpp"

namespace trickle::control {

class Jobs {
  public:
    /// Passes on the answers that are ready.
    void collect(HttpServer &server);
    /// Returns within how many milliseconds to call it again.
    long submit(HttpServer &server);
    void abandon_all();

  private:
    struct Submitted {
        Job job;
        worker::Task task;
        core::Microseconds queued_at = pg::now() - job.waited_milliseconds * core::millisecond;
    };

    bool may_submit(const Job &job) const;

    pg::Vector<Submitted> submitted_;
    /// An earlier front's may still be running.
    Oid last_number_ = static_cast<Oid>(pg::now());
};

} // namespace trickle::control
