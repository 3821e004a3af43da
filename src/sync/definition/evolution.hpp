// Following a migration of a sync's tables in place, with no new generation.
//
// The sync takes the new mapping from the schema change on. The tables whose rows it changes are backfilled, while the
// changes of all tables go on.
#pragma once

#include "sync/definition/generation.hpp"

namespace trickle::sync {

enum class Evolved {
    No,
    /// It has not, and only because a table cannot be backfilled, or its changes before the marker cannot be written.
    OnlyByRebuild,
    /// A marker that may let it is on its way.
    NotYet,
    Yes
};

/// For a generation that has come to the schema change at this position, or to a row before it that it cannot write,
/// under its lock. Not every change is one to follow so. One that its destination cannot notice always is. Added,
/// renamed and widened columns and added tables are if its options say so, or if someone has asked and that spares a
/// table its copy.
Evolved evolve(Generation &generation, int64 position, bool is_asked);

} // namespace trickle::sync
