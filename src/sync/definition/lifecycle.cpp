// A command locks the stream, the sync's name, the live generation and the staged one, in that order. A worker may come
// with its own generation locked already, but it gives way within its lock timeout.
#include "sync/definition/lifecycle.hpp"

#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/process.hpp"
#include "relay/arguments.hpp"
#include "relay/groups/backlog.hpp"
#include "relay/streams/capture.hpp"
#include "relay/streams/columns.hpp"
#include "relay/control.hpp"
#include "relay/groups/cursor.hpp"
#include "relay/groups/lifecycle.hpp"
#include "relay/streams/lifecycle.hpp"
#include "relay/log/worker.hpp"
#include "sync/pipeline/poison.hpp"
#include "sync/definition/seeding.hpp"
#include "sync/pipeline/worker.hpp"
#include "sync/definition/evolution.hpp"
#include "sync/definition/scope.hpp"
#include "sync/pipeline/tally.hpp"

extern "C" {
#include "common/pg_prng.h"
#include "foreign/foreign.h"
}

namespace trickle::sync {

namespace {

using pg::Options;

/// The tables that a rebuild copies.
enum class Scope { Concerned, All };

struct Sync {
    Generation live;
    std::optional<Generation> staged;

    static Sync lock(const char *name) {
        if (std::optional<relay::Group> group = relay::find_named(name))
            pg::lock(pg::Lock::Retain, group->stream, ShareLock);
        pg::lock_name(InvalidOid, name);
        std::optional<Generation> live = Generation::find(name, false);
        if (!live)
            pg::report_missing("sync", name, false);
        Sync sync{live->locked(), Generation::find(name, true)};
        if (sync.staged)
            sync.staged = sync.staged->locked();
        return sync;
    }

    /// The one with the latest options.
    Generation &newest() { return staged ? *staged : live; }

    pg::Vector<Generation *> both() {
        return staged ? pg::Vector<Generation *>{&live, &*staged} : pg::Vector<Generation *>{&live};
    }

    Targets all_targets() {
        Targets targets;
        for (const Generation *generation : both())
            for (Targets own = generation->targets(); const Target &target : own.all)
                targets.all.push_back(target);
        return targets;
    }
};

void drop(const Generation &generation) {
    relay::drop_group(generation.group());
    summon_at_commit(generation.id());
}

/// Only someone who resumes a sync has its server looked up by name again, after a restore or a DROP SERVER.
Oid server_of(const Generation &generation) {
    return GetForeignServerExtended(generation.server, FSV_MISSING_OK)
               ? generation.server
               : get_foreign_server_oid(generation.definition.server, false);
}

/// Lets these tables stand still until a rebuild is swapped in; or all, if it cannot go on without them. It stores it.
void stand_still(Generation &live, const char *reason, std::span<const Oid> tables) {
    if (tables.empty() || !can_go_on_without(live, tables))
        return live.stop(Halt::AwaitingRebuild, reason);
    ereport(LOG, errmsg("%s goes on without the tables that need a rebuild: %s", live.group().description(), reason));
    for (Oid table : tables)
        live.stale_tables.intern(table);
    if (std::optional<Poison> poison = relay::first_poison_in(live.id(), Poison::State::Pausing);
        poison && live.stale_tables.contains(poison->table)) {
        relay::remove_pausing_poisons(live.id());
        live.group().poison_change = nullptr;
    }
    live.halt = Halt::None;
    live.halt_reason = reason;
    live.forget_failures();
    live.revision++;
    live.store();
    summon_at_commit(live.id());
}

/// The targets of the live generation that a rebuild need not copy, unless it maps them in another way.
pg::Vector<Target> sound_targets_of(const Sync &sync, std::span<const Oid> concerned) {
    pg::Vector<Target> sound = sound_targets(sync.live, concerned);
    // What an earlier rebuild was to copy still has to be.
    if (sync.staged)
        sound.keep_if([kept = sync.staged->left_out()](const Target &target) { return kept.contains(target.table); });
    return sound;
}

/// Where the destination has no place for a second generation, the new one takes the live one's at once.
void start_rebuild(Sync &sync, Plan plan, Scope scope) {
    plan.definition.is_staged = Endpoint::of(plan.server, plan.owner).module->swap != nullptr;
    plan.earlier = sync.all_targets();
    pg::Vector<Oid> concerned = changed_tables(sync.live);
    if (std::optional<Poison> poison = relay::first_poison_in(sync.live.id(), Poison::State::Pausing))
        concerned.intern(poison->table);
    // Where nothing singles a table out, whoever asks wants them all.
    bool has_cause =
        !concerned.empty() || !sync.live.stale_tables.empty() || sync.staged ||
        !map_plan(plan, relay::present_shape(relay::hold_stream(plan.stream))).targets.is_same_as(sync.live.targets());
    if (scope == Scope::Concerned && has_cause && (plan.definition.is_staged || inherits_backlog(plan, sync.live)))
        plan.sound = sound_targets_of(sync, concerned.span());
    Generation before = sync.live;
    before.number = sync.newest().number;
    if (plan.definition.is_staged && (sync.live.halt == Halt::MappingChanged ||
                                      (!concerned.empty() && can_go_on_without(sync.live, concerned.span()))))
        stand_still(sync.live, before.halt_reason ? before.halt_reason : "it is being rebuilt", concerned.span());
    if (sync.staged)
        drop(*sync.staged);
    if (!plan.definition.is_staged && !inherits_backlog(plan, sync.live))
        drop(sync.live);
    add_generation(plan, &before);
}

void rebuild(Sync &sync, const Options &options, Scope scope) {
    sync.live.require_not_suspended();
    start_rebuild(sync, plan_like(sync.newest(), options), scope);
}

/// A dump does not say whose the sync was, and whoever resumes it need never have seen its transforms.
void require_trusted_transforms(const Plan &plan) {
    relay::Shape shape = relay::present_shape(relay::hold_stream(plan.stream));
    relay::run_with_path(plan.owner, plan.search_path, [&] {
        for (const relay::Table &table : shape.tables)
            if (const char *query = plan.definition.options.object("transform").string(table.name))
                require_trusted_functions(query, table);
    });
}

/// A dump does not say which targets the sync had claimed. They are taken to be those that its options stand for.
Targets targets_of_dump(const Plan &plan, const Generation &dumped, const Options &options) {
    Plan before = plan;
    if (options.names("targets") || options.names("tables"))
        before.definition.options = dumped.definition.options.without("transform");
    Targets targets;
    if (!dumped.definition.is_refused)
        pg::attempt_on_data(
            [&] { targets = map_plan(before, relay::present_shape(relay::hold_stream(plan.stream))).targets; });
    targets.change_tenures(Target::Tenure::New, Target::Tenure::Held);
    return targets;
}

/// For a sync in a database that is not the one it was made in. Whoever resumes one that came from a dump owns it.
void start_over(Sync &sync, const Options &options) {
    Plan plan = plan_like(sync.newest(), options);
    plan.definition.is_staged = false;
    plan.owner = OidIsValid(sync.live.group().owner) ? plan.owner : GetUserId();
    plan.server = server_of(sync.live);
    if (sync.live.number == 0 && !options.names("transform"))
        require_trusted_transforms(plan);
    plan.earlier = sync.live.number == 0 ? targets_of_dump(plan, sync.live, options) : sync.all_targets();
    if (!sync.live.definition.is_refused)
        plan.earlier.change_tenures(Target::Tenure::Held, Target::Tenure::Inherited);
    for (Generation *generation : sync.both())
        if (generation != &sync.live || !inherits_backlog(plan, sync.live))
            drop(*generation);
    Generation before = sync.live;
    before.halt_reason = before.suspension();
    before.group().is_paused = false;
    before.may_take_over = true;
    add_generation(plan, &before);
}

void refuse_mapping(const char *detail, const char *hint) {
    ereport(ERROR, errcode(pg::mapping_changed), errmsg("cannot change a sync's mapping in this way"),
            errdetail("%s", detail), errhint("%s", hint));
}

bool has_same_places(const Targets &a, const Targets &b) {
    return std::ranges::equal(a.all, b.all, [](const Target &x, const Target &y) {
        auto type_of = [](const Target &target) {
            return [&](int column) { return std::string_view(target.types[column]); };
        };
        return x.table == y.table && strcmp(x.name, y.name) == 0 && x.is_keyed == y.is_keyed &&
               std::ranges::equal(x.key, y.key, {}, type_of(x), type_of(y));
    });
}

/// The rows at the destination stay as they are, and those from here on are mapped the new way.
void change_mapping(Generation &generation, const Options &options) {
    Oid stream = generation.group().stream;
    Plan plan = plan_like(generation, options);
    Mapped mapped = map_plan(plan, generation.halt == Halt::MappingChanged && generation.halt_position != 0
                                       ? relay::schema_version_at(stream, generation.halt_position).shape
                                       : relay::present_shape(relay::hold_stream(stream)));
    Options old = generation.definition.options;
    bool is_same = mapped.targets.is_same_as(generation.targets());
    if (!is_same && !options.flag("migrate"))
        refuse_mapping("The destination has rows that were mapped the old way.",
                       "Call trickle.rebuild_sync(), or add \"migrate\": true to leave those rows as they are.");
    if (!is_same && !settle_tallies(generation).empty())
        refuse_mapping("It is being rebuilt.", "Call trickle.rebuild_sync() with the new options.");
    if (!has_same_places(mapped.targets, generation.targets()) || mapped.options.has("tables") != old.has("tables") ||
        strcmp(mapped.options.object("key").json().source, old.object("key").json().source) != 0 ||
        Settings(mapped.options).format != Settings(old).format)
        refuse_mapping("A migration keeps the tables, their targets and keys, and the format.",
                       "Call trickle.rebuild_sync().");
    generation.definition.options = mapped.options;
    generation.group().search_path = plan.search_path;
    for (Targets before = generation.targets(); Target & target : mapped.targets.all)
        target.take_lineage_of(*before.find(target.table));
    mapped.targets.retired = generation.targets().retired;
    generation.stored_targets = mapped.targets.datum();
    if (!is_same)
        generation.earliest_version = generation.written_version;
    if (generation.halt == Halt::MappingChanged)
        generation.halt = Halt::None;
}

void change_options(Sync &sync, const Options &options) {
    Options others = options.without("migrate");
    for (const char *key : mapping_options)
        others = others.without(key);
    if (options.flag("migrate") || others.keys().size() != options.without("migrate").keys().size()) {
        if (sync.staged || sync.live.standing.mismatch(true))
            refuse_mapping(sync.staged ? "It is being rebuilt." : "It is suspended.",
                           sync.staged ? "Call trickle.rebuild_sync() with the new options."
                                       : "Give the options as you resume it.");
        change_mapping(sync.live, options);
    }
    if (others.has("reconcile_every"))
        Endpoint::of(server_of(sync.live), sync.live.owner()).require_reconciliation();
    for (Generation *generation : sync.both()) {
        generation->definition.options = Settings(generation->definition.options.merged_with(others)).options;
        // It takes over once for each time that it is told to, or two syncs that may replace would take turns.
        if (Settings(others).replaces_existing) {
            generation->may_take_over = true;
            generation->halt = generation->halt == Halt::Suspended ? Halt::None : generation->halt;
            if (generation->halt == Halt::Occupied)
                generation->forget_failures();
        }
    }
}

void resume(Generation &generation) {
    relay::Group &group = generation.group();
    generation.may_take_over |= generation.suspension() != nullptr;
    generation.identity = feed::Identity::present();
    generation.server = server_of(generation);
    generation.forget_failures();
    if (generation.halt != Halt::MappingChanged && generation.halt != Halt::AwaitingRebuild)
        generation.halt = Halt::None;
    relay::remove_pausing_poisons(generation.id());
    group.is_paused = false;
    group.poison_change = nullptr;
}

} // namespace

void create_sync(const char *name, Oid stream, Oid server, const Options &options) {
    relay::require_relay();
    const char *id = psprintf("%016llx", static_cast<unsigned long long>(pg_prng_uint64(&pg_global_prng_state)));
    add_generation({{name, "", false, options, false, id}, stream, server, GetUserId(), relay::pinned_search_path()},
                   nullptr);
}

void alter_sync(const char *name, const Options &options, std::optional<bool> is_paused) {
    Sync sync = Sync::lock(name);
    if (is_paused == false && sync.live.standing.mismatch(true))
        return start_over(sync, options);
    change_options(sync, options);
    for (Generation *generation : sync.both()) {
        if (is_paused)
            *is_paused ? void(generation->group().is_paused = true) : resume(*generation);
        generation->revision++;
        generation->store();
        summon_at_commit(generation->id());
    }
    if (options.flag("migrate"))
        relay::have_capture_widened(relay::hold_stream(sync.live.group().stream));
    if (is_paused == false && sync.newest().halt == Halt::MappingChanged &&
        (sync.staged || evolve(sync.live, sync.live.halt_position, true) != Evolved::Yes))
        rebuild(sync = Sync::lock(name), Options(), Scope::Concerned);
}

void rebuild_sync(const char *name, const Options &options) {
    Sync sync = Sync::lock(name);
    // Whoever starts a rebuild over as it is has found that it was not enough.
    rebuild(sync, options, sync.staged && options.keys().empty() ? Scope::All : Scope::Concerned);
}

bool replace_sync(const Generation &live, Oid server, const Options &options) {
    const char *name = live.definition.name;
    Generation newest = Generation::find(name, true).value_or(live);
    if (server != server_of(newest))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("cannot move sync \"%s\" to another server", name),
                errhint("Its rows are at the one that it has. Create a sync of another name, or drop this one first."));
    // One that came from a dump has no owner until it is resumed.
    Oid owner = OidIsValid(newest.group().owner) ? newest.owner() : GetUserId();
    Plan plan = {{name, "", false, options}, live.group().stream, server, owner, relay::pinned_search_path()};
    Options changes = newest.definition.options.changes_to(
        map_plan(plan, relay::present_shape(relay::hold_stream(plan.stream))).options);
    if (std::ranges::any_of(mapping_options, [&](const char *key) { return changes.names(key); }))
        rebuild_sync(name, changes);
    else if (!changes.keys().empty())
        alter_sync(name, changes, std::nullopt);
    return !changes.keys().empty();
}

void drop_sync(const char *name, bool is_confirmed) {
    // Before its locks, since it waits for the relay.
    if (std::optional<Generation> live = Generation::find(name, false);
        !is_confirmed && live && relay::has_backlog(live->group()))
        ereport(
            ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
            errmsg("cannot drop sync \"%s\": it has changes that its destination has not been given", name),
            errhint("Let it deliver them and its quarantine. To discard them, give the sync's name as \"confirm\"."));
    for (Sync sync = Sync::lock(name); Generation * generation : sync.both())
        drop(*generation);
}

void await_rebuild(Generation &live, const char *reason, std::span<const Oid> tables) {
    if (!Generation::find(live.definition.name, true) && !present_targets(live))
        return meet_new_mapping(live, "its tables or its mapping have changed", 0);
    stand_still(live, reason, tables);
    if (Sync sync = Sync::lock(live.definition.name); !sync.staged)
        start_rebuild(sync, plan_like(live, pg::Options()), Scope::Concerned);
}

bool reseed(const relay::Stream &stream, Generation &generation, Reseed cause, std::span<const Oid> tables) {
    std::optional<Targets> targets = present_targets(generation);
    if (!targets)
        return meet_new_mapping(generation, "its tables or its mapping have changed", 0), false;
    ereport(LOG, errmsg("%s takes a new snapshot: %s", generation.group().description(), cause.reason));
    bool is_staged = generation.definition.is_staged;
    if (std::optional<Generation> live = is_staged ? Generation::find(generation.definition.name, false) : std::nullopt)
        keep_rows(*targets, sound_targets_of({*live, generation}, {}).span());
    else if (generation.is_for_log())
        keep_rows(*targets, (tables.empty() ? pg::Vector<Target>() : sound_targets(generation, tables)).span());
    generation.stored_targets = targets->datum();
    if (generation.is_for_log() && (cause.can_read_on || generation.standing.loss())) {
        reseed_after_backlog(stream, generation);
        relay::count_reseed(generation.group(), cause.reason);
    } else {
        relay::remove_poisons(generation.id());
        relay::reseed_group(stream, generation.standing, relay::Start::Snapshot, cause.reason,
                            generation.left_out().span());
    }
    // A log that goes back to before this lacks changes of the tables that it keeps.
    generation.earliest_version = generation.is_for_log() && !targets->kept_tables().empty()
                                      ? std::max(generation.written_version, generation.earliest_version)
                                      : 0;
    generation.written_version = 0;
    generation.restart_comparison();
    // A rebuild is verified anew.
    generation.reconciled_at = is_staged ? 0 : generation.reconciled_at;
    return true;
}

void meet_new_mapping(Generation &generation, const char *reason, int64 position, bool may_rebuild) {
    if (!generation.definition.is_staged && Generation::find(generation.definition.name, true))
        return stand_still(generation, reason, changed_tables(generation).span());
    generation.stop(Halt::MappingChanged, reason, position);
    may_rebuild |= generation.settings().on_schema_change == OnSchemaChange::Rebuild;
    if ((!may_rebuild && !has_replaced_tables(generation)) || generation.precedes_snapshot(position))
        return;
    if (ErrorData *error = pg::attempt_on_data([&] {
            Sync sync = Sync::lock(generation.definition.name);
            rebuild(sync, Options(), Scope::Concerned);
        })) {
        generation.group().set_error(*error);
        generation.store();
    }
}

void meet_refusal(Generation &generation, const ErrorData &error) {
    if (!generation.stale_tables.empty())
        return await_rebuild(generation, "its destination has refused a transaction while some tables stood still");
    if (!generation.is_for_log() && !generation.unfilled_tables().empty())
        return await_rebuild(generation, "its destination has refused a transaction before a backfill was complete");
    generation.stop(Halt::Refused, "the destination has refused a transaction or a swap, for no one record");
    generation.group().set_error(error);
    generation.failure_count++;
    generation.store();
}

void finish_swap(const Generation &staged) {
    Sync sync = Sync::lock(staged.definition.name);
    if (!sync.staged || sync.staged->number != staged.number)
        return;
    Generation &next = *sync.staged;
    for (pg::Vector<Oid> kept = next.left_out(); const Poison &poison : relay::poisons_of(sync.live.id()))
        if (kept.contains(poison.table) && poison.state != Poison::State::Pausing)
            relay::copy_poison(poison, next.id());
    drop(sync.live);
    next.group().name = next.definition.name;
    next.definition.is_staged = false;
    next.revision++;
    next.store();
    ereport(LOG, errmsg("%s has swapped its rebuild in", next.group().description()));
}

} // namespace trickle::sync
