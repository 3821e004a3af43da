// Comparing a destination with its source.
#pragma once

#include "sync/definition/generation.hpp"

namespace trickle::sync {

struct Difference {
    const char *relation;
    /// As JSON.
    const char *key;
    /// MISSING, EXTRA or DIFFERENT.
    const char *problem;
};

enum class Purpose {
    List,
    Repair,
    /// Before a swap. What is in quarantine does not count.
    Verify,
};

/// Calls `report`, which may be null, for each key that differs, and returns how many do. While the sync is running,
/// a key that has a change on its way is left out. The caller holds the Destination lock, in a transaction.
int64 reconcile(const Generation &generation, Link &link, Purpose purpose,
                void (*report)(void *argument, const Difference &difference), void *argument);

/// Counts those in the next piece of one table, for a sync that is running and goes on meanwhile. It needs a
/// transaction, but not that lock. Returns whether the table is done.
bool compare_piece(const Generation &generation, const Target &target, TableProgress &progress);

} // namespace trickle::sync
