// The front's handlers. It starts them as jobs come, and keeps one of each database free of slow jobs while it can.
#pragma once

#include "control/http_module.hpp"
#include "control/shared.hpp"

extern "C" {
#include "postmaster/bgworker.h"
#include "storage/dsm.h"
#include "storage/shm_mq.h"
}

namespace trickle::control {

/// A handler's segment has the queue of jobs, and then that of answers.
inline constexpr Size handler_queue_size = Size{256} * 1024;

class Pool {
  public:
    /// Passes on the answers that are ready, and notices the handlers that have ended.
    void collect(HttpServer &server);
    /// Returns within how many milliseconds to call it again.
    long assign(HttpServer &server);
    /// Their jobs are forgotten.
    void dismiss_all();

  private:
    struct Handler {
        /// Null while the place is free.
        BackgroundWorkerHandle *process;
        Oid database;
        /// Null once it has been dismissed.
        dsm_segment *segment;
        MemoryContext context;
        shm_mq_handle *jobs;
        shm_mq_handle *answers;
        std::optional<Job> job;
        bool is_job_sent;
        core::Microseconds idle_since;
    };

    Handler *handler_for(const Job &job);
    Handler *start(Oid database);
    static void dismiss(Handler &handler);
    static void advance(Handler &handler, HttpServer &server);

    std::array<Handler, max_handlers> handlers_ = {};
    core::Microseconds next_start_ = 0;
};

} // namespace trickle::control
