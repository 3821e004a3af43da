#pragma once

#include "pg/server.hpp"

namespace trickle::plan {

/// Replaces by NULL the outputs of subqueries in FROM that nothing reads. The server's planner does the same,
/// so they must not be evaluated, and they should not keep a query from being incremental.
void prune_unused_outputs(Query *query);

} // namespace trickle::plan
