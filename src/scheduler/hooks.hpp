// How ordinary backends keep the scheduler informed, and out of their way.
#pragma once

#include "pg/server.hpp"

namespace trickle::scheduler {

/// With the library preloaded, this also asks for shared memory and registers the launcher.
void install();

struct Absence {
    const char *reason;
    const char *hint;
};
/// Why no schedule takes effect in this database, if none does.
std::optional<Absence> absence();

/// Has the scheduler look at every table of this database.
void request_recheck();

} // namespace trickle::scheduler
