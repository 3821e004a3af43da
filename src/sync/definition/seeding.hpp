// Making generations, and the checks that their options have to pass.
#pragma once

#include "sync/definition/generation.hpp"

namespace trickle::sync {

struct Plan {
    Definition definition;
    Oid stream;
    Oid server;
    Oid owner;
    /// For the names in the options.
    const char *search_path;
    /// Those of the generations before it, for their tenures.
    Targets earlier = {};
    /// Those whose rows need no copy if they are mapped as before.
    pg::Vector<Target> sound = {};
};

/// The plan of a generation like this one, with these options added. Names are looked up as the caller would only if
/// it gives a transform, or else the caller's search path would change what the old one means.
Plan plan_like(const Generation &generation, const pg::Options &options);

struct Mapped {
    pg::Options options;
    Targets targets = {};
};

/// Raises unless the plan suits the tables and the destination, and no other sync has one of its targets.
Mapped map_plan(const Plan &plan, const relay::Shape &shape);

/// Whether a generation of this plan takes over that one's group. It does if the destination is a log of changes, which
/// no snapshot makes up for.
bool inherits_backlog(const Plan &plan, const Generation &before);

/// With a snapshot. It has a greater number than `after`, and like that may be paused or allowed to take over.
void add_generation(const Plan &plan, const Generation *after);

/// Gives a log a new seed, and a snapshot once it has had all of its backlog that can be read. The snapshot lacks the
/// tables that it keeps.
void reseed_after_backlog(const relay::Stream &stream, Generation &generation);

} // namespace trickle::sync
