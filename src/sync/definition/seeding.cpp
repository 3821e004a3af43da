#include "sync/definition/seeding.hpp"

#include "pg/session/process.hpp"
#include "relay/arguments.hpp"
#include "relay/streams/capture.hpp"
#include "relay/control.hpp"
#include "relay/groups/lifecycle.hpp"
#include "relay/streams/lifecycle.hpp"
#include "sync/pipeline/worker.hpp"
#include "relay/groups/cursor.hpp"
#include "sync/pipeline/poison.hpp"
#include "pg/session/locks.hpp"
#include "sync/definition/scope.hpp"
#include "relay/insertions/insertions.hpp"
#include "sync/pipeline/tally.hpp"

namespace trickle::sync {

namespace {

using pg::Json;
using pg::Options;

/// The sync judges markers and undecodable rows itself.
Options group_options(const Options &options) {
    return Options(Json::object({{"tables", options.has("tables") ? options.json("tables") : Json{"null"}},
                                 {"on_schema_change", Json::string("dynamic")},
                                 {"on_decode_failure", Json::string("dynamic")}})
                       .jsonb());
}

/// In Redis, the keys of "a:b" would be among those of "a".
bool overlap(std::string_view a, std::string_view b) {
    if (a.size() > b.size())
        std::swap(a, b);
    return b.starts_with(a) && (a.size() == b.size() || b[a.size()] == ':');
}

/// A log puts a prefix before a name that is not the user's.
void require_apart(const Target &target, std::span<const Target> others, const char *sync, bool is_log = false) {
    for (const Target &other : others)
        if (&other != &target && (is_log ? target.is_named == other.is_named && strcmp(target.name, other.name) == 0
                                         : overlap(target.name, other.name)))
            ereport(ERROR, errcode(ERRCODE_DUPLICATE_OBJECT),
                    errmsg("target \"%s\" overlaps target \"%s\" of sync \"%s\"", target.name, other.name, sync),
                    errdetail("Each would remove or overwrite the other's rows."),
                    errhint("Give it another name, in the option \"targets\"."));
}

void require_own_targets(const Plan &plan, const Targets &targets, const Endpoint &endpoint) {
    for (const Target &target : targets.all)
        require_apart(target, targets.all.span(), plan.definition.name);
    if (!endpoint.can(TRICKLE_IDEMPOTENT_UPSERTS) && !endpoint.can(TRICKLE_EXCLUSIVE_TARGETS))
        return;
    pg::lock_name(plan.server, "targets");
    for (const relay::Group &group : relay::all_groups())
        if (std::optional<Generation> other = group.is_sync ? Generation::find(group.id) : std::nullopt;
            other && other->server == plan.server && strcmp(other->definition.name, plan.definition.name) != 0)
            for (Targets taken = other->targets(); const Target &target : targets.all)
                require_apart(target, taken.all.span(), other->definition.name,
                              !endpoint.can(TRICKLE_IDEMPOTENT_UPSERTS));
}

/// A log is one place, whatever its targets. Its backlog may need those that it has had.
void inherit_targets(Targets &targets, const Generation &before, const Targets &earlier) {
    for (Target &target : targets.all)
        target.tenure = earlier.all.empty() ? target.tenure : earlier.all[0].tenure;
    for (Targets old = before.targets(); Target target : old.all) {
        target.options = before.definition.options;
        targets.retired.push_back(target);
    }
    auto is_new = [&](const Target &old) {
        return std::ranges::none_of(targets.retired, [&](const Target &known) { return known.maps_like(old); });
    };
    for (Targets old = before.awaits_snapshot() ? before.targets() : Targets{}; const Target &target : old.retired)
        if (is_new(target))
            targets.retired.push_back(target);
}

/// Its quarantine stays, as part of the backlog.
feed::ConsumerId take_over_group(relay::Group group, const Generation &before) {
    group.id = before.id();
    group.search_path = relay::pinned_search_path();
    relay::store_group(group);
    relay::remove_pausing_poisons(group.id);
    return group.id;
}

/// The changes of the tables that a log keeps are not to wait for the rows of the others. So the snapshot only empties
/// those, and backfills follow.
void queue_copy(const relay::Stream &stream, Generation &generation) {
    Targets targets = generation.targets();
    pg::Vector<Oid> kept = targets.kept_tables(), left_out, unindexed;
    for (const Target &target : kept.empty() ? std::span<const Target>() : targets.all.span()) {
        left_out.push_back(target.table);
        if (!kept.contains(target.table) && !target.has_key_index())
            unindexed.push_back(target.table);
    }
    const relay::Checkpoint &checkpoint = generation.standing.checkpoint;
    int64 replaced = checkpoint.later_snapshot != 0 ? checkpoint.later_snapshot_position : 0;
    settle_tallies(generation);
    relay::queue_snapshot(stream, generation.standing, left_out.span(), unindexed.span());
    for (const Target &target : targets.all) {
        if (kept.contains(target.table))
            continue;
        bound_tallies(generation, target.table, replaced);
        if (kept.empty())
            relay::cancel_insertion(generation.group(), target.table);
        else if (unindexed.contains(target.table))
            begin_tally(generation, target.table);
        else
            relay::ask_for_insertion(generation.group(), target.table);
    }
}

} // namespace

void reseed_after_backlog(const relay::Stream &stream, Generation &generation) {
    relay::Standing &standing = generation.standing;
    standing.checkpoint.snapshot_epoch =
        pg::next_token(std::max(standing.checkpoint.snapshot_epoch, standing.checkpoint.later_snapshot_epoch));
    if (standing.loss_ahead() || standing.mismatch(true))
        relay::start_group(stream, standing, relay::Start::Resume);
    else
        queue_copy(stream, generation);
}

bool inherits_backlog(const Plan &plan, const Generation &before) {
    return before.number != 0 && !Endpoint::of(plan.server, plan.owner).can(TRICKLE_IDEMPOTENT_UPSERTS) &&
           !plan.definition.is_staged;
}

Plan plan_like(const Generation &generation, const Options &options) {
    Definition definition = generation.definition;
    bool keeps_path = options.keys().empty() || (definition.options.has("transform") && !options.names("transform"));
    definition.options = definition.options.merged_with(options).without("migrate");
    return {definition, generation.group().stream, generation.server, generation.owner(),
            keeps_path ? generation.group().search_path : relay::pinned_search_path()};
}

Mapped map_plan(const Plan &plan, const relay::Shape &whole) {
    Endpoint endpoint = Endpoint::of(plan.server, plan.owner);
    Mapped mapped{plan.definition.options};
    relay::run_with_path(plan.owner, plan.search_path, [&] {
        relay::require_reader(plan.stream);
        relay::Shape shape = relay::Selection::parse(group_options(mapped.options), whole).applied_to(whole);
        if (shape.tables.empty())
            ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                    errmsg("stream \"%s\" has no tables", get_rel_name(plan.stream)),
                    errhint("Give it some with trickle.alter_stream()."));
        mapped.options = spelled_out(mapped.options, shape, endpoint);
        Settings settings(mapped.options);
        pin_settings(plan.owner, plan.search_path, mapped.options.has("transform"));
        mapped.targets = map_tables(settings, shape, endpoint);
    });
    require_own_targets(plan, mapped.targets, endpoint);
    return mapped;
}

void add_generation(const Plan &plan, const Generation *after) {
    Mapped mapped = map_plan(plan, relay::present_shape(relay::hold_stream(plan.stream)));
    mapped.targets.take_tenures_of(plan.earlier);
    keep_rows(mapped.targets, plan.sound.span());
    pg::Vector<Oid> kept = mapped.targets.kept_tables();
    Definition definition = plan.definition;
    definition.options = mapped.options;
    definition.server = Endpoint::of(plan.server, plan.owner).name;
    relay::Group group{.stream = plan.stream,
                       .name = definition.is_staged ? psprintf("%s (rebuild)", definition.name) : definition.name,
                       .owner = plan.owner,
                       .start = relay::Start::Snapshot,
                       .options = group_options(mapped.options),
                       .is_paused = after && after->group().is_paused,
                       .reseed_count = after ? after->group().reseed_count + 1 : 0,
                       .reseed_reason = !after               ? nullptr
                                        : after->halt_reason ? after->halt_reason
                                                             : "it was rebuilt",
                       .is_sync = true,
                       .reader_options = definition.stored()};
    bool inherits = after && inherits_backlog(plan, *after);
    if (inherits)
        inherit_targets(mapped.targets, *after, plan.earlier);
    else
        relay::reserve_name(group, false);
    relay::run_with_path(plan.owner, plan.search_path, [&] {
        group.id = inherits ? take_over_group(group, *after) : relay::create_group(group, kept.span());
    });

    Generation generation{relay::Standing::of(group), definition};
    generation.number = std::max(after ? after->number + 1 : 0, pg::now() / core::millisecond);
    generation.server = plan.server;
    generation.stored_targets = mapped.targets.datum();
    // A worker must not take it for one that had its group's number before.
    generation.revision = pg::next_token(0);
    generation.identity = feed::Identity::present();
    generation.earliest_version =
        inherits && !kept.empty() ? std::max(after->written_version, after->earliest_version) : 0;
    generation.may_take_over = after ? after->may_take_over : generation.settings().replaces_existing;
    generation.store();
    if (inherits) {
        relay::Stream stream = relay::hold_stream(plan.stream);
        bool is_sound = !generation.standing.mismatch(true);
        relay::Selection old = generation.standing.selection;
        relay::resolve_selection(stream, generation.standing);
        generation.standing.selection.add_gone(old, relay::present_shape(stream));
        generation.standing.selection.store(group.id);
        // It is for other tables now, which must not be taken for a checkpoint from elsewhere.
        if (is_sound)
            generation.standing.save_at(generation.standing.checkpoint.position);
        reseed_after_backlog(stream, generation);
    }
    summon_at_commit(group.id);
}

} // namespace trickle::sync
