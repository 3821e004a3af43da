// Taking locks that keep users out, without holding them up. Others queue behind a request for a lock, so each request
// is soon withdrawn, and made again once those who were in its way have ended.
#pragma once

#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/process.hpp"
#include "pg/session/settings.hpp"

namespace trickle::pg {

/// Calls `try_once(milliseconds)`, which is to wait no longer for a lock, until that returns true. The time grows after
/// ten tries, since long transactions may overlap without end. The session's lock_timeout holds for them all.
template <class Try>
void try_until_free(std::span<const RelationLock> locks, Try try_once) {
    constexpr int brief = 50, brief_tries = 10, max_doublings = 12;
    TimestampTz start = GetCurrentTimestamp();
    for (int tries = 1; !try_once(brief << std::clamp(tries - brief_tries, 0, max_doublings)); tries++) {
        if (LockTimeout > 0 && TimestampDifferenceExceeds(start, GetCurrentTimestamp(), LockTimeout))
            ereport(ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE), errmsg("canceling statement due to lock timeout"),
                    errhint("Try again when the table is less busy, or raise lock_timeout."));
        wait_for_holders(locks);
    }
}

/// Runs `work`, which takes these locks, in a subtransaction. `prepare` comes before each try, and is not undone.
template <class Prepare, class Work>
void when_free(std::span<const RelationLock> locks, Prepare prepare, Work work) {
    try_until_free(locks, [&](int milliseconds) {
        prepare();
        ErrorData *error = attempt([&] {
            int level = NewGUCNestLevel();
            set_locally("lock_timeout", psprintf("%d", milliseconds));
            work();
            AtEOXact_GUC(false, level);
        });
        // A deadlock that is still there after so many tries is over a lock that was taken before.
        if (error && error->sqlerrcode != ERRCODE_LOCK_NOT_AVAILABLE &&
            (!is_busy(error) || milliseconds > DeadlockTimeout))
            ReThrowError(error);
        return error == nullptr;
    });
}

} // namespace trickle::pg
