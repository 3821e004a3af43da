// Reconciling on a schedule. It is a task of its own, which compares a piece of one table in each round while the sync
// goes on.
#pragma once

#include "sync/definition/generation.hpp"

namespace trickle::sync {

void install_reconciling();

/// For a generation that can run.
void reconcile_if_due(const Generation &generation);

} // namespace trickle::sync
