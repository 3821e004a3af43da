// The SQL functions that manage syncs: arguments in, results out.
#include "audit/audit.hpp"
#include "pg/session/roles.hpp"
#include "pg/session/locks.hpp"
#include "relay/arguments.hpp"
#include "relay/transformations/transformation.hpp"
#include "sync/definition/lifecycle.hpp"
#include "sync/pipeline/poison.hpp"
#include "sync/pipeline/reconcile.hpp"
#include "sync/pipeline/worker.hpp"
#include "table/refresh/refresh.hpp"
#include "relay/insertions/dead_letters.hpp"

extern "C" {
#include "foreign/foreign.h"
}

namespace trickle::sync {

namespace {

using relay::Arguments;
using relay::Remedy;

/// The stream's owner has no say over another's sync, which runs as that role and has its credentials.
Generation own_sync(const Arguments &arguments, bool operator_will_do = false) {
    std::optional<Generation> live = Generation::find(arguments.string(0), false);
    if (!live)
        pg::report_missing("sync", arguments.string(0), false);
    if (!has_privs_of_role(GetUserId(), live->owner()) &&
        !(operator_will_do && pg::has_admin_role(pg::AdminRole::Operator)))
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("must be owner of sync \"%s\"", live->definition.name),
                errhint("Do this as the role that created it."));
    return *live;
}

/// Returns whether the generation has that change in a state to which the remedy applies.
bool apply_remedy(Generation generation, const char *change_id, Remedy remedy) {
    using State = Poison::State;
    pg::Vector<Poison> named = relay::poisons_named(generation.id(), change_id);
    named.keep_if([&](const Poison &poison) { return (poison.state == State::Pausing) == is_for_pause(remedy); });
    for (const Poison &poison : named) {
        // A record that is superseded has nothing left to write. It stays for as long as it could come again.
        bool is_spent = poison.state == State::Superseded;
        if (remedy == Remedy::Retry || remedy == Remedy::Drop ||
            (is_spent && generation.has_passed(poison.place.position)))
            remove_poison(generation.id(), poison.place);
        else if (!is_spent)
            store_poison(generation.id(), poison.in(remedy == Remedy::Replay ? State::Due : State::Quarantined));
    }
    if (!named.empty() && is_for_pause(remedy)) {
        generation.group().poison_change = generation.group().error = nullptr;
        generation.revision++;
        generation.store();
    }
    summon_at_commit(generation.id());
    return !named.empty();
}

} // namespace

TRICKLE_SQL_FUNCTION(trickle_create_sync) {
    table::require_writable("create_sync()");
    Arguments arguments(fcinfo);
    relay::Group group{.stream = arguments.stream(1), .name = arguments.new_name(0), .is_sync = true};
    relay::require_reader(group.stream);
    Oid server = get_foreign_server_oid(NameStr(*DatumGetName(arguments.get(2))), false);
    pg::Options options = arguments.options(3, stored_options);
    pg::IfTaken if_taken = arguments.if_taken(4, 5);
    if (if_taken == pg::IfTaken::Replace && relay::find_replaced(group)) {
        Generation live = own_sync(arguments);
        if (replace_sync(live, server, options))
            audit::record(fcinfo);
    } else if (relay::reserve_name(group, if_taken == pg::IfTaken::Skip)) {
        audit::record(fcinfo);
        create_sync(group.name, group.stream, server, options);
    }
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_alter_sync) {
    table::require_writable("alter_sync()");
    audit::record(fcinfo);
    Arguments arguments(fcinfo);
    Generation live = own_sync(arguments, !arguments.has(1));
    pg::act_for(live.owner(), [&] {
        alter_sync(live.definition.name, arguments.options_or_none(1, all_options), arguments.is_paused(2));
    });
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_rebuild_sync) {
    table::require_writable("rebuild_sync()");
    audit::record(fcinfo);
    Arguments arguments(fcinfo);
    rebuild_sync(own_sync(arguments).definition.name, arguments.options_or_none(1, stored_options));
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_drop_sync) {
    table::require_writable("drop_sync()");
    Arguments arguments(fcinfo);
    if (std::optional<Generation> live = Generation::find(arguments.string(0), false)) {
        relay::require_group_owner(live->group());
        if (arguments.has(2) && strcmp(arguments.string(2), live->definition.name) != 0)
            arguments.refuse(2, "it is not the sync's name", "To confirm it, give the sync's name again.");
        audit::record(fcinfo);
        drop_sync(live->definition.name, arguments.has(2));
    } else {
        pg::report_missing("sync", arguments.string(0), arguments.flag(1));
    }
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_reconcile_sync) {
    table::require_writable("reconcile_sync()");
    Arguments arguments(fcinfo);
    Purpose purpose = arguments.flag(1) ? Purpose::Repair : Purpose::List;
    InitMaterializedSRF(fcinfo, 0);
    Generation generation = own_sync(arguments);
    // A swap may end the generation that this has waited for.
    for (feed::ConsumerId locked = InvalidOid; locked != generation.id(); generation = own_sync(arguments))
        pg::lock(pg::Lock::Destination, locked = generation.id(), ExclusiveLock);
    generation.require_not_suspended();
    generation.endpoint().require_reconciliation();

    MemoryContext context = pg::make_context("trickle reconciliation");
    int64 count = pg::in_context(context, [&] {
        auto report = [](void *call, const Difference &difference) {
            pg::return_row(static_cast<FunctionCallInfo>(call),
                           {CStringGetTextDatum(difference.relation), pg::Json{difference.key}.jsonb(),
                            CStringGetTextDatum(difference.problem)});
        };
        return reconcile(generation, *generation.link(false), purpose, report, fcinfo);
    });
    MemoryContextDelete(context);
    pg::unlock(pg::Lock::Destination, generation.id(), ExclusiveLock);
    generation = generation.locked();
    generation.note_differences(count);
    generation.store();
    if (purpose == Purpose::Repair)
        audit::record(fcinfo);
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_resolve_poison) {
    table::require_writable("resolve_poison()");
    audit::record(fcinfo);
    constexpr const char *actions[] = {"RETRY", "QUARANTINE", "REPLAY", "DROP"};
    Arguments arguments(fcinfo);
    const char *change_id = arguments.string(1);
    auto remedy = static_cast<Remedy>(arguments.keyword(2, actions));
    // An operator cannot see the rows that it would replay or drop.
    bool is_for_operators = is_for_pause(remedy), is_known = false;
    pg::Vector<relay::Group> namesakes = relay::readable_groups_named(arguments.string(0));
    for (const relay::Group &group : is_for_pause(remedy) ? pg::Vector<relay::Group>() : namesakes)
        if (relay::resolve_dead_letter(group, change_id, remedy))
            PG_RETURN_VOID();
    if (std::optional<relay::Group> group = relay::find_named(arguments.string(0)); group && group->handler) {
        if (!is_for_operators || !pg::has_admin_role(pg::AdminRole::Operator))
            relay::require_stream_owner(group->stream);
        pg::act_for(pg::owner_of(group->stream), [&] {
            relay::Standing standing = relay::Standing::of(relay::lock_group(*group));
            is_known = relay::resolve_poison(standing, change_id, remedy);
        });
    } else if (group) {
        Generation live = own_sync(arguments, is_for_operators);
        is_known = apply_remedy(live.locked(), change_id, remedy);
        if (std::optional<Generation> staged = Generation::find(live.definition.name, true))
            is_known |= apply_remedy(staged->locked(), change_id, remedy);
    } else if (namesakes.empty()) {
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
                errmsg("group, transformation or sync \"%s\" does not exist", arguments.string(0)),
                errhint("The views trickle.groups, trickle.transformations and trickle.syncs list them."));
    }
    if (!is_known && !is_for_pause(remedy))
        arguments.refuse(1, "nothing is in quarantine under it", "The view trickle.quarantine lists what is.");
    if (!is_known)
        arguments.refuse(1, "it has paused nothing",
                         "The views trickle.syncs and trickle.transformations show the change that has.");
    PG_RETURN_VOID();
}

} // namespace trickle::sync
