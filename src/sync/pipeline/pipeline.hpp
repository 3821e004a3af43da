// Moving a stream's changes to a destination. These run outside any transaction, under the Destination lock, so that a
// slow destination holds no snapshot and keeps no command waiting.
#pragma once

#include "core/scheduling/schedule.hpp"
#include "sync/pipeline/session.hpp"

namespace trickle::sync {

enum class Pumped {
    /// The time is up.
    More,
    CaughtUp,
    /// The generation has stopped, and the session is of no more use.
    Stopped,
    /// The same, but it needs a new snapshot.
    RowsChanged,
};

/// Writes and acknowledges batches. It ends only between transactions. Nothing after the position `last` is written.
Pumped pump(Session &session, core::Microseconds deadline, int64 last = PG_INT64_MAX);

/// For a generation that has caught up. Finds what no change would show while its tables are quiet: a function that has
/// been replaced, or an index that has gone.
Pumped check_mapping(Session &session);

/// Writes the quarantined records that someone has asked for.
void replay_due(Session &session);

} // namespace trickle::sync
