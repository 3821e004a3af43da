#include "sync/pipeline/swap.hpp"

#include "pg/session/locks.hpp"
#include "pg/session/process.hpp"
#include "sync/definition/lifecycle.hpp"
#include "sync/definition/scope.hpp"
#include "sync/pipeline/reconcile.hpp"
#include "pg/fence.hpp"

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
        generation.note_differences(count);
        passes = count == 0;
        passes ? generation.store()
               : generation.stop(Halt::Unverified,
                                 psprintf("verifying has found " INT64_FORMAT " keys that differ", count));
    });
    return passes;
}

/// Writes what it has up to the position, and nothing later. Returns false if it has stopped.
bool pump_through(Session &session, int64 last) {
    for (int64 position = -1; position < last;) {
        if (Pumped pumped = pump(session, 0, last); pumped != Pumped::More && pumped != Pumped::CaughtUp)
            return false;
        pg::in_transaction([&] { position = session.load().standing.position(); });
    }
    return true;
}

/// The same for the live generation, whose refusals must not stop the staged one.
bool pump_live_through(Session &live, int64 last) {
    bool is_there = false;
    ErrorData *error = pg::catch_error([&] { is_there = pump_through(live, last); });
    if (error && error->sqlerrcode != pg::destination_refused)
        ReThrowError(error);
    if (error)
        pg::in_transaction([&] {
            Generation generation = live.lock();
            meet_refusal(generation, *error);
        });
    return is_there;
}

int64 head_of(const Session &session) {
    int64 head = 0;
    pg::in_transaction([&] { head = session.load().standing.progress.head; });
    return head;
}

/// Brings both generations to one position, so that one checkpoint holds for the rows of both. Returns the staged one's
/// new session, or null if either has stopped.
Session *draw_level(feed::ConsumerId live_id, feed::ConsumerId staged_id, MemoryContext context) {
    // Opening them proves their rows, and leaves the staged one with the greater token.
    Session *live = Session::open(live_id, {}, context, nullptr);
    Session *staged = live ? Session::open(staged_id, {}, context, nullptr) : nullptr;
    int64 head = staged ? head_of(*staged) : 0;
    if (!staged || !pump_live_through(*live, head) || !pump_through(*staged, head))
        return nullptr;
    Bookmark level = staged->bookmark;
    bool is_ready = false;
    pg::in_transaction([&] {
        pg::wait_point("sync_level");
        Generation generation = staged->load();
        is_ready = generation.reconciled_at != 0 && !lacks_tables(generation) && live->load().can_run();
        level.position = head;
        level.mark = mark_of(generation.group().stream, head);
    });
    if (!is_ready)
        return nullptr;
    staged->version = std::max(staged->version, live->bookmark.version);
    staged->write({}, level, false, [] {});
    pg::in_transaction([&] {
        Generation generation = staged->lock();
        generation.written_version = generation.earliest_version = staged->bookmark.version;
        generation.store();
    });
    return staged;
}

void swap_in(Session &session) {
    session.swap_in();
    pg::in_transaction([&] {
        pg::wait_point("sync_swapped");
        finish_swap(session.load());
    });
}

} // namespace

Pumped verify_and_swap(Session &session) {
    if (!verify(session))
        return Pumped::Stopped;
    feed::ConsumerId live_id = InvalidOid;
    bool is_partial = false, must_wait = false;
    // The live generation stands still from here on, so that what readers see never goes back.
    pg::in_transaction([&] {
        Generation staged = session.load();
        std::optional<Generation> live = Generation::find(staged.definition.name, false);
        is_partial = live && !staged.left_out().empty();
        must_wait = live && is_partial && !live->can_run();
        if (live && !must_wait)
            pg::lock_for_session(pg::Lock::Destination, live_id = live->id());
    });
    if (must_wait)
        return Pumped::CaughtUp;
    if (Session *level = is_partial ? draw_level(live_id, session.id, GetMemoryChunkContext(&session))
                         : pump_through(session, head_of(session)) ? &session
                                                                   : nullptr)
        swap_in(*level);
    return Pumped::Stopped;
}

} // namespace trickle::sync
