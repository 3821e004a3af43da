#include "sync/session.hpp"

#include "pg/locks.hpp"
#include "pg/process.hpp"
#include "relay/cursor.hpp"
#include "relay/lifecycle.hpp"
#include "sync/lifecycle.hpp"

namespace trickle::sync {

namespace {

/// What a destination says on a new connection.
struct Finding {
    Bookmark::Text text;
    bool is_intact;
    std::optional<Bookmark> bookmark;
    /// Another sync has taken one of the targets.
    bool is_displaced;

    static Finding at(Link &link, bool (*is_wanted_elsewhere)() = nullptr) {
        Finding found;
        found.is_intact = link.read_checkpoint(found.text, is_wanted_elsewhere);
        found.is_displaced = std::string_view(found.text.data()).starts_with(TRICKLE_DISPLACED);
        found.is_intact &= !found.is_displaced;
        found.bookmark = Bookmark::parse(found.text.data() + (found.is_displaced ? strlen(TRICKLE_DISPLACED) : 0));
        return found;
    }
    bool is_of(const Generation &generation) const {
        return bookmark && bookmark->instance == present_instance() && bookmark->generation == generation.number;
    }
    bool has_rows() const { return is_intact && bookmark && bookmark->position != Bookmark::unseeded; }
};

/// Null unless a writer that this database does not know of has been there.
const char *sign_of_stranger(const Generation &generation, const Finding &found) {
    if (!found.bookmark)
        return found.text[0] != '\0' ? "the destination's checkpoint is not one of this version of trickle" : nullptr;
    if (found.is_displaced)
        return found.is_of(generation) ? "another sync has taken one of its targets" : nullptr;
    if (found.bookmark->instance != present_instance())
        return "the destination's checkpoint is that of another database's sync with this name";
    if (found.bookmark->generation > generation.number ||
        (found.is_of(generation) && found.bookmark->token > generation.token))
        return "a copy of this database has written to the destination";
    return nullptr;
}

/// Moves the group to the destination's position. Returns why it cannot, or null.
const char *follow(Generation &generation, const Finding &found) {
    relay::Standing &standing = generation.standing;
    if (!found.is_intact || !found.bookmark)
        return "the destination has lost its checkpoint, or a target";
    const Bookmark &there = *found.bookmark;
    if (!found.is_of(generation) || there.seed != generation.seed() || there.token > generation.token ||
        there.position < standing.checkpoint.started_at)
        return "the destination has rows from another snapshot";
    if (there.position > standing.checkpoint.position || generation.is_in_snapshot()) {
        if (there.position > standing.progress.head ||
            (there.position > standing.position() && there.mark != mark_of(standing.group.stream, there.position)))
            return "the destination is ahead of this database";
        relay::acknowledge(standing, there.position);
    } else if (there.version < generation.written_version) {
        if (there.version < generation.earliest_version || !relay::rewind_group(standing, there.position))
            return "the destination has gone back further than the stream is kept";
        ereport(LOG, errmsg("the destination of %s has gone back, so it replays from position " INT64_FORMAT,
                            standing.group.description(), there.position));
    }
    generation.written_version = there.version;
    return nullptr;
}

/// Returns the checkpoint to claim, or nothing if the generation has stopped.
std::optional<Bookmark> align(Generation &generation, const Finding &found, const char *reason_to_reseed) {
    relay::Standing &standing = generation.standing;
    relay::Stream stream = relay::hold_stream(standing.group.stream);
    bool is_live = !generation.definition.is_staged;
    std::optional<Generation> rebuild = is_live ? Generation::find(generation.definition.name, true) : std::nullopt;
    // Only on_failover lets it get here from another home.
    generation.may_take_over |= std::exchange(generation.home, present_home()) != present_home();
    // It is that of the rebuild, or of one that was replaced just as it was swapped in.
    if (rebuild && found.bookmark && found.bookmark->instance == present_instance() &&
        found.bookmark->generation > generation.number && found.bookmark->generation <= rebuild->number)
        return generation.stop(Halt::AwaitingRebuild, "its rebuild is being swapped in"), std::nullopt;
    if (const char *sign = sign_of_stranger(generation, found); sign && !generation.may_take_over)
        return generation.stop(Halt::Suspended, sign), std::nullopt;

    const char *loss = reason_to_reseed ? reason_to_reseed : standing.loss();
    if (!loss && standing.mismatch())
        relay::start_group(stream, standing, relay::Start::Checkpoint);
    const char *reason = loss ? loss : follow(generation, found);
    if (reason) {
        // Unless readers see a new snapshot all at once, rows that are stale serve them better than none.
        const Endpoint endpoint = generation.endpoint();
        bool keeps_rows = found.has_rows() && endpoint.module->swap && !endpoint.can(TRICKLE_WHOLE_TRANSACTIONS);
        bool needs_snapshot = loss || !generation.is_in_snapshot();
        if (is_live && (keeps_rows || (rebuild && needs_snapshot)))
            return await_rebuild(generation, reason), std::nullopt;
        if (needs_snapshot && !reseed(stream, generation, reason))
            return std::nullopt;
    }

    Bookmark old = found.bookmark.value_or(Bookmark{});
    Bookmark next = reason ? Bookmark{present_instance(), generation.number, 0, generation.seed()} : old;
    next.token = generation.token = relay::next_token(std::max(generation.token, old.token));
    next.version = reason ? relay::next_token(old.version) : old.version;
    generation.store();
    // Or after a crash the token would be taken for a stranger's.
    ForceSyncCommit();
    return next;
}

} // namespace

Session *Session::open(feed::Consumer id, const char *reason_to_reseed, MemoryContext context,
                       bool (*is_wanted_elsewhere)()) {
    Session *session = nullptr;
    Link *live = nullptr;
    MemoryContext scratch = pg::make_context("trickle link", context);
    pg::in_transaction([&] {
        pg::in_context(context, [&] {
            if (std::optional<Generation> found = Generation::hold(id); found && found->can_run()) {
                Link *link = found->link(found->definition.is_staged);
                session = pg::make<Session>(id, found->revision, link->endpoint().digest(), link);
                live =
                    found->definition.is_staged ? pg::in_context(scratch, [&] { return found->link(false); }) : nullptr;
            }
        });
    });
    if (session == nullptr)
        return nullptr;
    Finding found = Finding::at(*session->link, is_wanted_elsewhere);
    std::optional<Finding> live_found = live ? std::optional(Finding::at(*live)) : std::nullopt;
    MemoryContextDelete(scratch);

    std::optional<Bookmark> next;
    pg::in_transaction([&] {
        // A swap was cut short once the destination had made it.
        if (live_found && live_found->is_of(session->load()))
            return finish_swap(session->load());
        Generation generation = session->lock();
        next = align(generation, found, reason_to_reseed);
    });
    if (!next)
        return nullptr;
    session->bookmark = *next;
    session->link->claim({found.text.data(), next->text().data(), next->token, next->position == Bookmark::unseeded});
    pg::in_transaction([&] {
        pg::wait_point("sync_claimed");
        if (Generation generation = session->lock(); std::exchange(generation.may_take_over, false))
            generation.store();
    });
    return session;
}

Generation Session::load() const {
    std::optional<Generation> found = Generation::hold(id);
    if (!found || found->revision != revision || found->suspension() || found->endpoint().digest() != endpoint_digest)
        ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg("the sync has been changed meanwhile"));
    return *found;
}

Generation Session::lock() const {
    if (pg::hold_extension())
        pg::lock(pg::Lock::Group, id, ExclusiveLock);
    return load();
}

void Session::check() const {
    if (Finding found = Finding::at(*link); !found.is_intact || strcmp(found.text.data(), bookmark.text().data()) != 0)
        link->raise_fenced();
}

} // namespace trickle::sync
