// A source with many routed tables wakes its router, which says whom the changes concern (feed/consumers/route.hpp).
#pragma once

#include "scheduler/shared.hpp"
#include "scheduler/timetable.hpp"
#include "worker/task.hpp"

namespace trickle::scheduler {

extern const worker::Kind routing;

struct Router {
    Oid source;
    Oid owner;
    /// A tenth of the shortest schedule among its tables.
    core::Microseconds period;
    core::Microseconds started_at = 0;
    bool has_changes = true;
    /// Its tables may not be those of its last round.
    bool adopts = true;
    bool is_running = false;
    bool has_stragglers = false;
    /// If it has, when to have a round though nothing has changed. Otherwise they would show a lag that is not theirs.
    core::Microseconds settles_at = worker::never;

    core::Microseconds due_at() const;
    void start(Oid database);
    /// A job with one of its tables has ended.
    void note_refresh();
    /// Tells the agenda of the tables that a round has found concerned. Returns whether one has ended.
    bool collect(Oid database, const Timetable &timetable, core::Agenda &agenda);
};

/// Those of `previous` that are running carry over.
pg::Vector<Router> routers_for(const Timetable &timetable, const pg::Vector<Router> &previous);

} // namespace trickle::scheduler
