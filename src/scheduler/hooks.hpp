// How ordinary backends keep the scheduler informed, and out of their way.
#pragma once

#include "core/schedule.hpp"
#include "pg/server.hpp"

namespace trickle::scheduler {

/// With the library preloaded, this also asks for shared memory and registers the launcher.
void install();

/// How the launcher, and commands that need a database to themselves, reach the processes of the layer above.
struct Tenant {
    /// Called in the launcher. Returns when to come back.
    core::Microseconds (*look_after)();
    bool (*is_in)(Oid database);
    void (*leave)(Oid database);
};
inline Tenant tenant;

struct Absence {
    const char *reason;
    const char *hint;
};
/// Why no schedule takes effect in this database, if none does.
std::optional<Absence> absence();

/// Has the scheduler look at every table of this database.
void request_recheck();

} // namespace trickle::scheduler
