#include "sync/pipeline/session.hpp"

#include "pg/session/locks.hpp"
#include "pg/session/process.hpp"
#include "relay/groups/cursor.hpp"
#include "relay/streams/lifecycle.hpp"
#include "sync/definition/lifecycle.hpp"
#include "sync/destination/tenancy.hpp"
#include "sync/definition/scope.hpp"
#include "sync/pipeline/tally.hpp"

namespace trickle::sync {

namespace {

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

/// The generation before may have written a last batch to the log, which is not to come again.
void pass_predecessors_batch(Generation &generation, const Bookmark &there) {
    relay::Standing &standing = generation.standing;
    if (there.instance == present_instance() && there.generation < generation.number &&
        there.position > standing.position() && there.position < standing.gap() && there.mark != 0 &&
        there.mark == mark_of(standing.group.stream, there.position))
        relay::acknowledge(standing, there.position);
}

/// Whether a log still has all that it has been given, so that a snapshot may leave tables out.
bool has_all_changes(const Generation &generation, const Finding &found) {
    return found.is_intact && found.bookmark && found.bookmark->instance == present_instance() &&
           found.bookmark->version >= std::max(generation.written_version, generation.earliest_version);
}

/// Returns false if the generation has stopped, because the checkpoint is not for it to replace.
bool admit(Generation &generation, const Finding &found, const Tenancy &tenancy) {
    bool is_live = !generation.definition.is_staged;
    std::optional<Generation> rebuild = is_live ? Generation::find(generation.definition.name, true) : std::nullopt;
    // Only on_failover lets it get here from another server.
    if (std::exchange(generation.identity, feed::Identity::present()).difference().data_directory) {
        generation.may_take_over = true;
        generation.store();
    }
    // It is that of the rebuild, or of one that was replaced just as it was swapped in.
    if (rebuild && found.bookmark && found.bookmark->instance == present_instance() &&
        found.bookmark->generation > generation.number && found.bookmark->generation <= rebuild->number)
        return generation.stop(Halt::AwaitingRebuild, "its rebuild is being swapped in"), false;
    if (const char *objection = is_live ? tenancy.objection_to(found) : nullptr) {
        generation.stop(Halt::Suspended, objection);
        return generation.note_refusal(true), false;
    }
    if (const char *sign = sign_of_stranger(generation, found); sign && !generation.may_take_over)
        return generation.stop(Halt::Suspended, sign), false;
    return true;
}

/// Returns the checkpoint to claim, or nothing if the generation has stopped or needs another link.
std::optional<Bookmark> align(Generation &generation, const Finding &found, Reseed wanted) {
    relay::Standing &standing = generation.standing;
    relay::Stream stream = relay::hold_stream(standing.group.stream);
    bool is_live = !generation.definition.is_staged;
    bool has_rebuild = is_live && Generation::find(generation.definition.name, true);
    const char *loss = wanted.reason ? wanted.reason : standing.loss();
    if (!loss && found.bookmark && lacks_counts(generation, found.bookmark->position))
        loss = "the destination is ahead of this database";
    if (!loss && standing.mismatch())
        relay::start_group(stream, standing, relay::Start::Checkpoint);
    if (!loss && generation.is_for_log() && found.is_intact && found.bookmark)
        pass_predecessors_batch(generation, *found.bookmark);
    const char *reason = loss ? loss : follow(generation, found);
    pg::Vector<Oid> concerned = !reason || !is_live || !wanted.can_read_on || standing.loss() ? pg::Vector<Oid>()
                                : wanted.reason ? changed_tables(generation)
                                                : found.lost_tables;
    if (!concerned.empty() && can_go_on_without(generation, concerned.span()))
        return await_rebuild(generation, reason, concerned.span()), std::nullopt;
    bool lacks_changes = generation.is_for_log() && !has_all_changes(generation, found);
    if (reason) {
        // Unless readers see a new snapshot all at once, rows that are stale serve them better than none.
        const Endpoint endpoint = generation.endpoint();
        bool keeps_rows = found.has_rows() && endpoint.module->swap && !endpoint.can(TRICKLE_WHOLE_TRANSACTIONS);
        // A log passes over the places that it has had under a seed.
        bool has_used_seed = generation.is_for_log() && found.has_rows() && found.bookmark->seed == generation.seed();
        bool needs_snapshot = loss || has_used_seed || !generation.awaits_snapshot() ||
                              (lacks_changes && !generation.targets().kept_tables().empty());
        if (is_live && (keeps_rows || (has_rebuild && needs_snapshot)))
            return await_rebuild(generation, reason), std::nullopt;
        int left_out = generation.left_out().size();
        if (needs_snapshot && !reseed(stream, generation, {reason, wanted.can_read_on},
                                      lacks_changes ? std::span<const Oid>() : concerned.span()))
            return std::nullopt;
        // The link is for other tables now.
        if (generation.left_out().size() != left_out)
            return generation.store(), std::nullopt;
    }

    Bookmark old = found.bookmark.value_or(Bookmark{});
    Bookmark next = reason ? Bookmark{present_instance(), generation.number, 0, generation.seed()} : old;
    next.token = generation.token = pg::next_token(std::max(generation.token, old.token));
    next.version = reason ? pg::next_token(old.version) : old.version;
    generation.store();
    // Or after a crash the token would be taken for a stranger's.
    ForceSyncCommit();
    return next;
}

/// A target that was stored without what its transform rests on takes that as it is now.
void note_foundations(Generation &generation) {
    Targets targets = generation.targets();
    if (!generation.definition.options.has("transform") ||
        std::ranges::any_of(targets.all, [](const Target &target) { return target.foundations.has_value(); }))
        return;
    for (Targets now = present_targets(generation).value_or(Targets{}); const Target &target : now.all) {
        Target &own = targets.all[static_cast<int>(now.index_of(&target))];
        own.foundations = target.foundations;
        own.surroundings = target.surroundings;
    }
    generation.stored_targets = targets.datum();
}

/// Puts on record, before a row is written to them, that the targets with these tenures are the sync's.
void hold(Generation &generation, std::initializer_list<Target::Tenure> tenures) {
    Targets targets = generation.targets();
    for (Target::Tenure tenure : tenures)
        targets.change_tenures(tenure, Target::Tenure::Held);
    generation.stored_targets = targets.datum();
    ForceSyncCommit();
}

} // namespace

Session *Session::open(feed::ConsumerId id, Reseed wanted, MemoryContext context, bool (*is_wanted_elsewhere)()) {
    Session *session = nullptr;
    Link *live = nullptr;
    MemoryContext scratch = pg::make_context("trickle link", context);
    pg::in_transaction([&] {
        pg::in_context(context, [&] {
            if (std::optional<Generation> found = Generation::hold(id); found && found->can_run()) {
                Link *link = found->link(found->definition.is_staged);
                session = pg::make<Session>(id, found->revision, link->endpoint().digest(), link);
                link->publish_calls();
                live =
                    found->definition.is_staged ? pg::in_context(scratch, [&] { return found->link(false); }) : nullptr;
            }
        });
    });
    if (session == nullptr)
        return nullptr;
    Finding found = Finding::at(*session->link, is_wanted_elsewhere);
    Finding live_found = live ? Finding::at(*live) : found;

    std::optional<Tenancy> tenancy;
    bool goes_on = false;
    pg::in_transaction([&] {
        // A swap was cut short once the destination had made it.
        if (live && live_found.is_of(session->load()))
            return finish_swap(session->load());
        Generation generation = session->lock();
        // A table that has joined the sync has no target yet, which is no loss.
        Targets targets = generation.targets();
        if (!live && !found.lost_tables.empty()) {
            found.lost_tables.keep_if([&](Oid table) { return targets.find(table)->tenure != Target::Tenure::New; });
            found.is_intact = found.lost_tables.empty();
        }
        Tenancy own = pg::in_context(scratch, [&] { return Tenancy::of(generation); });
        if (admit(generation, found, own))
            tenancy = own;
        goes_on = !live && !(targets.has(Target::Tenure::New) && targets.has(Target::Tenure::Held)) &&
                  found.is_intact && found.is_of(generation);
    });
    if (!tenancy)
        return nullptr;
    // Targets that are as this generation has claimed them need no other proof.
    bool may_displace = goes_on || tenancy->require_free(live ? *live : *session->link, live_found);
    MemoryContextDelete(scratch);

    std::optional<Bookmark> next;
    pg::in_transaction([&] {
        pg::wait_point("sync_claiming");
        Generation generation = session->lock();
        next = align(generation, found, wanted);
    });
    if (!next)
        return nullptr;
    session->bookmark = *next;
    session->link->claim(
        {found.text.data(), next->text().data(), next->token, next->position == Bookmark::unseeded, may_displace});
    pg::in_transaction([&] {
        pg::wait_point("sync_claimed");
        Generation generation = session->lock();
        generation.may_take_over = false;
        note_foundations(generation);
        if (!generation.definition.is_staged)
            hold(generation, {Target::Tenure::New, Target::Tenure::Inherited});
        generation.note_refusal(false);
    });
    return session;
}

void Session::swap_in() {
    MemoryContext scratch = pg::make_context("trickle link", GetMemoryChunkContext(this));
    Link *live = nullptr;
    Tenancy tenancy;
    pg::in_transaction([&] {
        pg::in_context(scratch, [&] {
            Generation generation = load();
            live = generation.link(false);
            tenancy = Tenancy::of(generation);
        });
    });
    // A rebuild may take hours, in which nothing has kept others from a target that is new to the sync.
    tenancy.require_free(*live, Finding::at(*live));
    MemoryContextDelete(scratch);
    // A swap that is cut short may leave some rows there.
    pg::in_transaction([&] {
        Generation generation = lock();
        hold(generation, {Target::Tenure::New});
        generation.store();
    });
    link->swap(bookmark.text().data());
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
