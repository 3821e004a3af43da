// What each backend says of the long work that it is doing. Others read it unguarded, so they may see it half written.
#pragma once

#include "pg/server.hpp"

namespace trickle::pg {

struct Progress {
    enum class Work { None, Refresh, Snapshot };

    Work work;
    pid_t pid;
    Oid database;
    /// The stream table or the stream.
    Oid object;
    TimestampTz started_at;
    /// Stages, or tables. They count from 1; zero is the time before the first.
    int step;
    int steps;
    int64 rows;
    /// The subtransaction level whose abort ends it.
    int level;
};

/// Call only while the library is being preloaded.
void request_progress_memory();

/// This backend's. It is in private memory if there is none that is shared.
extern Progress *own_progress;

void begin_progress(Progress::Work work, Oid object);
inline void end_progress() {
    own_progress->work = Progress::Work::None;
}

} // namespace trickle::pg
