#include "sync/swap.hpp"

#include "pg/locks.hpp"
#include "pg/process.hpp"
#include "sync/lifecycle.hpp"
#include "sync/pipeline.hpp"
#include "sync/reconcile.hpp"

namespace trickle::sync {

namespace {

/// Returns false if the generation has stopped. Once resumed it is not verified again, so the operator has the last
/// word.
bool verify(Session &session) {
    bool passes = true;
    pg::in_transaction([&] {
        if (session.load().reconciled_at != 0)
            return;
        pg::wait_point("sync_verifying");
        int64 count = reconcile(session.load(), *session.link, Purpose::Verify, nullptr, nullptr);
        Generation generation = session.lock();
        generation.reconciled_at = GetCurrentTimestamp();
        generation.difference_count = count;
        passes = count == 0;
        passes ? generation.store()
               : generation.stop(Halt::Unverified,
                                 psprintf("verifying has found " INT64_FORMAT " keys that differ", count));
    });
    return passes;
}

} // namespace

void verify_and_swap(Session &session) {
    if (!verify(session))
        return;
    // The live generation stands still from here on, so that what readers see never goes back.
    pg::in_transaction([&] {
        if (std::optional<Generation> live = Generation::find(session.load().definition.name, false))
            pg::lock_for_session(pg::Lock::Destination, live->id());
    });
    int64 head = 0;
    pg::in_transaction([&] { head = session.load().standing.progress.head; });
    for (int64 position = -1; position < head;) {
        if (Pumped pumped = pump(session, 0); pumped != Pumped::More && pumped != Pumped::CaughtUp)
            return;
        pg::in_transaction([&] { position = session.load().standing.position(); });
    }
    session.swap_in();
    pg::in_transaction([&] {
        pg::wait_point("sync_swapped");
        finish_swap(session.load());
    });
}

} // namespace trickle::sync
