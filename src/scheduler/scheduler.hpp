// The scheduler turns commits and the clock into refreshes. It lives in the launcher, so a database needs a worker only
// while something is due.
#pragma once

#include "core/scheduling/agenda.hpp"
#include "worker/task.hpp"

namespace trickle::scheduler {

/// trickle.max_workers
inline int max_workers = 4;
inline constexpr int max_workers_limit = 32;

void install();

struct Answer {
    core::Agenda::Outcome outcome;
    /// For a table that can change with no write.
    std::optional<core::Microseconds> sleeps_until = {};
};

/// Its number is the table.
extern const worker::Kind refreshing;
worker::Round run_job(const worker::Run &run);

/// For the launcher. Returns when to come back.
core::Microseconds schedule_all();

/// Has the scheduler look at every table of this database.
void request_recheck();

} // namespace trickle::scheduler
