#include "sync/definition/generation.hpp"

#include "feed/identity.hpp"
#include "pg/fence.hpp"
#include "pg/catalog/guards.hpp"
#include "pg/session/roles.hpp"
#include "relay/streams/capture.hpp"
#include "relay/control.hpp"
#include "sync/pipeline/worker.hpp"
#include "pg/session/settings.hpp"
#include "relay/insertions/insertions.hpp"
#include "relay/delivery/snapshot.hpp"
#include "sync/pipeline/tally.hpp"

extern "C" {
#include "utils/uuid.h"
}

namespace trickle::sync {

namespace {

using pg::Json;

constexpr const char *halt_names[] = {"NONE",       "SUSPENDED", "MAPPING_CHANGED", "AWAITING_REBUILD",
                                      "UNVERIFIED", "REFUSED",   "OCCUPIED"};

const relay::ControlTable<Generation> generations("generation", [](Generation &row, pg::Columns &column) {
    column("group_id", row.standing.group.id);
    column("number", row.number);
    column("server", row.server);
    column("targets", row.stored_targets, JSONBOID);
    column("revision", row.revision);
    column("fencing_token", row.token);
    column("may_take_over", row.may_take_over);
    column("written_version", row.written_version);
    column("earliest_version", row.earliest_version);
    column("halt", row.halt, halt_names);
    column("halt_reason", row.halt_reason);
    column("halt_position", row.halt_position);
    column("failure_count", row.failure_count);
    column.null_if_empty("written_at", row.written_at, TIMESTAMPTZOID);
    column.null_if_empty("reconciled_at", row.reconciled_at, TIMESTAMPTZOID);
    column("difference_count", row.difference_count);
    row.identity.bind(column);
    column("warning", row.warning);
    column.null_if_empty("warned_at", row.warned_at, TIMESTAMPTZOID);
    column("compared_tables", row.compared_tables);
    column("differences_so_far", row.differences_so_far);
    column("next_leaf", row.progress.leaf);
    column("next_file", row.progress.file);
    column("next_block", row.progress.block);
    column("next_cursor", row.progress.cursor);
    column("differences_in_table", row.progress.differences);
    column.null_if_empty("stale_tables", row.stale_tables);
    column("sent_through", row.sent_through);
    column.null_if_empty("retry_at", row.retry_at, TIMESTAMPTZOID);
});

} // namespace

Definition Definition::of(const relay::Group &group) {
    const pg::Options &stored = group.reader_options;
    const char *name = stored.string("name"), *server = stored.string("server"), *id = stored.string("id");
    return {name ? name : group.name, server ? server : "",      stored.flag("is_staged"),
            stored.object("options"), stored.flag("is_refused"), id ? id : ""};
}

pg::Options Definition::stored() const {
    pg::Options all(Json::object({{"name", Json::string(name)},
                                  {"server", Json::string(server)},
                                  {"is_staged", Json::boolean(is_staged)},
                                  {"options", options.json()},
                                  {"is_refused", Json::boolean(true)},
                                  {"id", Json::string(id)}})
                        .jsonb());
    all = *id != '\0' ? all : all.without("id");
    return is_refused ? all : all.without("is_refused");
}

Generation Generation::of(const relay::Standing &standing) {
    Generation generation = generations.find({standing.group.id}).value_or(Generation{});
    generation.standing = standing;
    generation.definition = Definition::of(standing.group);
    return generation;
}

std::optional<Generation> Generation::find(feed::ConsumerId id) {
    std::optional<relay::Standing> standing = relay::Standing::find(id);
    return standing && standing->group.is_sync ? std::optional(of(*standing)) : std::nullopt;
}

std::optional<Generation> Generation::find(const char *name, bool is_staged) {
    for (const relay::Group &group : relay::all_groups())
        if (std::optional<Definition> own = group.is_sync ? std::optional(Definition::of(group)) : std::nullopt;
            own && strcmp(own->name, name) == 0 && own->is_staged == is_staged)
            return find(group.id);
    return std::nullopt;
}

void Generation::store() const {
    relay::Group described = group();
    described.reader_options = definition.stored();
    relay::store_group(described);
    if (number != 0)
        generations.put(*this);
}

void Generation::forget(feed::ConsumerId id) {
    generations.remove({id});
    end_tallies(id);
}

Oid Generation::owner() const {
    return OidIsValid(group().owner) ? group().owner : pg::owner_of(group().stream);
}

relay::Shape Generation::present_shape() const {
    return standing.selection.applied_to(
        relay::present_shape(relay::find_stream(group().stream).value_or(relay::Stream{})));
}

Endpoint Generation::endpoint() const {
    Endpoint found = Endpoint::of(server, owner());
    if (!pg::is_granted_select(group().stream, owner()))
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("permission denied for stream \"%s\"", get_rel_name(group().stream)),
                errhint("Grant SELECT on it to the sync's owner."));
    return found;
}

Link *Generation::link(bool is_staged) const {
    Settings own = settings();
    return Link::make(endpoint(),
                      {definition.name, number, is_staged, own.format, own.timeout, own.replaces_existing,
                       own.on_schema_change == OnSchemaChange::Evolve, left_out(), definition.id},
                      targets());
}

const char *Generation::suspension() const {
    if (const char *reason = standing.mismatch(true))
        return reason;
    if (!RecoveryInProgress() && identity.difference().data_directory && !settings().resumes_after_failover)
        return "the server has been promoted, recovered from a backup, or copied";
    return halt == Halt::Suspended ? halt_reason : nullptr;
}

void Generation::require_not_suspended() const {
    if (const char *reason = suspension())
        ereport(
            ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
            errmsg("sync \"%s\" is suspended: %s", definition.name, reason),
            errhint("If this database is the one to write to its destination, resume it with trickle.alter_sync()."));
}

bool Generation::can_run() const {
    if (group().is_paused || group().poison_change || (halt != Halt::None && halt != Halt::Occupied) || suspension())
        return false;
    std::optional<Generation> live = definition.is_staged ? find(definition.name, false) : std::nullopt;
    return !live || !live->suspension();
}

relay::Status Generation::status() const {
    if (const char *reason = suspension())
        return {"SUSPENDED", reason};
    if (group().is_paused)
        return {"PAUSED", "it was paused"};
    if (group().poison_change)
        return {"PAUSED", psprintf("change %s is poison", group().poison_change)};
    if (halt == Halt::Occupied)
        return {"RETRYING", halt_reason};
    if (halt != Halt::None)
        return {halt == Halt::AwaitingRebuild ? "REBUILDING" : "PAUSED", halt_reason};
    if (standing.progress.error)
        return {"RETRYING", "its stream cannot go on, as the view trickle.streams explains"};
    if (std::optional<Generation> live = definition.is_staged ? find(definition.name, false) : std::nullopt;
        live && !live->can_run() && live->halt != Halt::AwaitingRebuild && !left_out().empty())
        return {"ACTIVE", "it can be swapped in only once the sync's other tables go on"};
    if (!stale_tables.empty() && failure_count == 0)
        return {"REBUILDING", "some tables stand still until they are rebuilt, and the others go on"};
    return {failure_count > 0 ? "RETRYING" : "ACTIVE", reason_for_no_progress(id())};
}

void Generation::forget_failures() {
    failure_count = 0;
    retry_at = 0;
    group().error = nullptr;
    if (halt == Halt::Occupied) {
        halt = Halt::None;
        halt_reason = nullptr;
    }
}

pg::Vector<Oid> Generation::unfilled_tables() const {
    pg::Vector<Oid> tables = relay::backfills_of(group());
    for (const relay::StoredSnapshot &piece : relay::snapshots_of(group().stream))
        if (piece.group == id() && piece.position() > standing.position())
            for (const relay::Table &table : piece.shape.tables)
                tables.intern(table.root);
    return tables;
}

void Generation::note_differences(int64 count) {
    reconciled_at = GetCurrentTimestamp();
    difference_count = count;
    restart_comparison();
}

void Generation::restart_comparison() {
    compared_tables = differences_so_far = 0;
    progress = {};
}

void Generation::note_refusal(bool is_refused) {
    definition.is_refused = is_refused;
    store();
}

void Generation::stop(Halt why, const char *reason, int64 position) {
    ereport(why == Halt::AwaitingRebuild ? LOG : WARNING, errcode(ERRCODE_WARNING),
            errmsg("%s has stopped: %s", group().description(), reason));
    halt = why;
    halt_reason = reason;
    halt_position = position;
    forget_failures();
    store();
}

uint64 present_instance() {
    return core::hash_bytes({DatumGetPointer(feed::instance_id()), UUID_LEN}, GetSystemIdentifier());
}

void pin_settings(Oid owner, const char *search_path, bool has_transform) {
    pin_mapping_settings(has_transform ? search_path : "pg_catalog, pg_temp");
    if (has_transform)
        pg::apply_login_limits(owner);
}

Targets map_tables(const Settings &settings, const relay::Shape &shape, const Endpoint &endpoint) {
    Targets targets;
    for (const relay::Table &table : shape.tables)
        targets.all.push_back(Mapping(settings, table, !endpoint.can(TRICKLE_IDEMPOTENT_UPSERTS)).target());
    return targets;
}

namespace {

/// None if its options no longer suit its tables.
Targets mapped_now(const Generation &generation) {
    relay::Shape shape = generation.present_shape();
    Endpoint endpoint = generation.endpoint();
    Targets targets;
    pg::attempt_on_data([&] {
        pg::run_as(generation.owner(), [&] {
            pin_settings(generation.owner(), generation.group().search_path,
                         generation.definition.options.has("transform"));
            targets = map_tables(generation.settings(), shape, endpoint);
        });
    });
    return targets;
}

} // namespace

bool has_replaced_tables(const Generation &generation) {
    Targets before = generation.targets(), now = mapped_now(generation);
    return !now.is_same_as(before) && std::ranges::is_permutation(now.all, before.all, [](Target a, const Target &b) {
        a.table = b.table;
        return strcmp(a.source, b.source) == 0 && a.maps_like(b);
    });
}

std::optional<Targets> present_targets(const Generation &generation) {
    Targets targets = mapped_now(generation);
    if (!targets.is_same_as(generation.targets()))
        return std::nullopt;
    targets.take_tenures_of(generation.targets());
    for (Targets old = generation.targets(); Target & target : targets.all)
        target.kept_from = old.find(target.table)->kept_from;
    targets.retired = generation.targets().retired;
    return targets;
}

} // namespace trickle::sync
