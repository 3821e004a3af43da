// The SQL functions that manage stream tables: arguments in, results out.
#include "feed/capture/method.hpp"
#include "audit/audit.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "plan/explain.hpp"
#include "plan/dependencies/relations.hpp"
#include "table/arguments.hpp"
#include "table/definition/lifecycle.hpp"
#include "table/immediate/immediate.hpp"
#include "table/immediate/maintenance.hpp"
#include "table/refresh/failures.hpp"
#include "table/refresh/upstream.hpp"
#include "plan/dependencies/settings.hpp"
#include "table/definition/rule.hpp"
#include "engine/verify.hpp"
#include "engine/joins/render.hpp"
#include "table/definition/alter.hpp"
#include "table/definition/convert.hpp"
#include "table/definition/capture.hpp"

using namespace trickle;
using namespace trickle::table;

namespace {

RefreshMode mode_argument(const Arguments &arguments, int number) {
    return static_cast<RefreshMode>(arguments.keyword(number, mode_names));
}

const char *schedule_argument(const Arguments &arguments, int number) {
    const char *schedule = arguments.string(number);
    core::Schedule parsed = pg::call_core([&] { return core::parse_schedule(schedule); });
    return parsed.is_timed() ? schedule : parsed.kind == core::Schedule::Kind::Manual ? "manual" : "downstream";
}

void check_scheduler(const Definition &definition) {
    if (definition.mode != RefreshMode::Immediate && definition.is_schedulable() &&
        definition.parsed_schedule().is_timed())
        warn_if_no_scheduler();
}

pg::Vector<const char *> key_argument(const Arguments &arguments, int number) {
    pg::Vector<const char *> names = pg::text_array_items(arguments.get(number));
    if (names.size() > INDEX_MAX_KEYS)
        arguments.refuse(number, "it has too many columns", psprintf("A key has at most %d.", INDEX_MAX_KEYS));
    for (int i = 0; i < names.size(); i++) {
        auto is_same = [&](const char *other) { return strcmp(other, names[i]) == 0; };
        if (names[i] == nullptr || std::any_of(names.begin(), names.begin() + i, is_same))
            arguments.refuse(number, "a column name is null or repeated", "Name each column of the key once.");
    }
    return names;
}

/// An empty name stands for none.
const char *channel_argument(const Arguments &arguments, int number) {
    const char *channel = arguments.string(number);
    if (strlen(channel) >= NAMEDATALEN)
        arguments.refuse(number, "it is too long", psprintf("A channel's name has at most %d bytes.", NAMEDATALEN - 1));
    return *channel ? channel : nullptr;
}

/// An empty condition stands for none.
const char *frozen_argument(const Arguments &arguments, int number) {
    const char *condition = arguments.string(number);
    return *condition ? condition : nullptr;
}

/// The numbers of the arguments that make a definition.
struct DefinitionArguments {
    int query, schedule, refresh_mode, orchestration_mode, key, notify_channel, reads, frozen;
};

Definition definition_from(const Arguments &arguments, DefinitionArguments at) {
    return {.query_text = arguments.string(at.query),
            .schedule = schedule_argument(arguments, at.schedule),
            .mode = mode_argument(arguments, at.refresh_mode),
            .key = arguments.has(at.key) ? key_argument(arguments, at.key) : pg::Vector<const char *>(),
            .notify_channel =
                arguments.has(at.notify_channel) ? channel_argument(arguments, at.notify_channel) : nullptr,
            .is_external = arguments.keyword(at.orchestration_mode, orchestration_names) == 1,
            .is_fresh = arguments.keyword(at.reads, reads_names) == 1,
            .frozen = arguments.has(at.frozen) ? frozen_argument(arguments, at.frozen) : nullptr};
}

std::optional<PartitionBy> partitioning_argument(const Arguments &arguments, int number) {
    return arguments.has(number) ? std::optional(PartitionBy::parse(arguments.string(number))) : std::nullopt;
}

bool is_partitioned_so(Oid table, std::optional<PartitionBy> by) {
    return by ? by->describes(get_definition(table)) : !get_definition(table).partition_width;
}

Datum return_lines(FunctionCallInfo fcinfo, const pg::Vector<const char *> &lines) {
    InitMaterializedSRF(fcinfo, MAT_SRF_USE_EXPECTED_DESC);
    for (const char *line : lines)
        pg::return_row(fcinfo, {CStringGetTextDatum(line)});
    return 0;
}

void drop(Oid table, bool cascade) {
    require_writable("drop_stream_table()");
    get_definition(table);
    pg::run_sql("DROP TABLE %s %s", pg::qualified_name(table), cascade ? "CASCADE" : "RESTRICT");
}

} // namespace

TRICKLE_SQL_FUNCTION(trickle_create_stream_table) {
    enum {
        name,
        query,
        schedule,
        refresh_mode,
        initialize,
        orchestration_mode,
        key,
        if_not_exists,
        notify_channel,
        or_replace,
        reads,
        frozen,
        partition_by
    };
    require_writable("create_stream_table()");
    Arguments arguments(fcinfo);
    RangeVar *relation = makeRangeVarFromNameList(pg::parse_qualified_name(arguments.string(name)));
    Definition definition = definition_from(
        arguments, {query, schedule, refresh_mode, orchestration_mode, key, notify_channel, reads, frozen});
    pg::IfTaken if_taken = arguments.if_taken(if_not_exists, or_replace);
    Oid schema = RangeVarGetCreationNamespace(relation);
    // Of two deploys that make the same call, the second waits and then finds it done.
    if (if_taken != pg::IfTaken::Refuse)
        pg::lock_name(schema, relation->relname);
    Oid existing = get_relname_relid(relation->relname, schema);
    if (if_taken != pg::IfTaken::Refuse && find_definition(existing)) {
        Alteration alteration;
        if (if_taken == pg::IfTaken::Skip) {
            ereport(NOTICE, errcode(ERRCODE_DUPLICATE_TABLE),
                    errmsg("stream table \"%s\" already exists, skipping", relation->relname));
        } else {
            pg::require_owner(existing);
            if (!is_partitioned_so(existing, partitioning_argument(arguments, partition_by)))
                ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                        errmsg("cannot change how stream table \"%s\" is partitioned", relation->relname),
                        errhint("Create another, and import any frozen rows with trickle.rewrite_history()."));
            alteration = alteration_to(existing, definition);
        }
        if (alteration.is_empty()) {
            pg::unlock_name(schema, relation->relname);
        } else {
            audit::record(fcinfo);
            alter(existing, alteration);
            check_scheduler(get_definition(existing));
            maintain_immediate_tables();
        }
        PG_RETURN_OID(existing);
    }
    audit::record(fcinfo);
    Oid table = create(relation, analyze_query(definition.query_text), definition, arguments.flag(initialize),
                       partitioning_argument(arguments, partition_by));
    check_scheduler(definition);
    PG_RETURN_OID(table);
}

TRICKLE_SQL_FUNCTION(trickle_compare_stream_table) {
    enum {
        stream_table,
        query,
        schedule,
        refresh_mode,
        orchestration_mode,
        key,
        notify_channel,
        reads,
        frozen,
        partition_by
    };
    Arguments arguments(fcinfo);
    Oid table = arguments.own_stream_table(stream_table);
    Alteration needed =
        alteration_to(table, definition_from(arguments, {query, schedule, refresh_mode, orchestration_mode, key,
                                                         notify_channel, reads, frozen}));
    pg::Vector<const char *> names;
    for (auto [name, differs] :
         {std::pair<const char *, bool>{"query", needed.query_text != nullptr},
          {"schedule", needed.schedule != nullptr},
          {"refresh_mode", needed.mode.has_value()},
          {"orchestration_mode", needed.is_external.has_value()},
          {"key", needed.key.has_value()},
          {"notify_channel", needed.notify_channel.has_value()},
          {"reads", needed.is_fresh.has_value()},
          {"frozen", needed.frozen.has_value()},
          {"partition_by", !is_partitioned_so(table, partitioning_argument(arguments, partition_by))}})
        if (differs)
            names.push_back(name);
    return pg::text_array(names.span());
}

TRICKLE_SQL_FUNCTION(trickle_convert_materialized_view) {
    enum { materialized_view, schedule };
    require_writable("convert_materialized_view()");
    audit::record(fcinfo);
    Arguments arguments(fcinfo);
    Oid view = DatumGetObjectId(arguments.get(materialized_view));
    Definition definition = {.mode = RefreshMode::Auto};
    definition.schedule = schedule_argument(arguments, schedule);
    convert(view, definition);
    check_scheduler(definition);
    PG_RETURN_OID(view);
}

TRICKLE_SQL_FUNCTION(trickle_alter_stream_table) {
    enum { stream_table, query, schedule, refresh_mode, status, key, notify_channel, reads, frozen, confirm };
    require_writable("alter_stream_table()");
    audit::record(fcinfo);
    Arguments arguments(fcinfo);
    constexpr const char *statuses[] = {"ACTIVE", "SUSPENDED"};
    bool sets_only_status =
        std::ranges::none_of(std::array{query, schedule, refresh_mode, key, notify_channel, reads, frozen},
                             [&](int each) { return arguments.has(each); });
    Oid table =
        sets_only_status ? arguments.operable_stream_table(stream_table) : arguments.own_stream_table(stream_table);
    Alteration alteration;
    if (arguments.has(query))
        alteration.query_text = arguments.string(query);
    if (arguments.has(schedule))
        alteration.schedule = schedule_argument(arguments, schedule);
    if (arguments.has(refresh_mode))
        alteration.mode = mode_argument(arguments, refresh_mode);
    if (arguments.has(status))
        alteration.is_suspended = arguments.keyword(status, statuses) == 1;
    if (arguments.has(key))
        alteration.key = key_argument(arguments, key);
    if (arguments.has(notify_channel))
        alteration.notify_channel = channel_argument(arguments, notify_channel);
    if (arguments.has(reads))
        alteration.is_fresh = arguments.keyword(reads, reads_names) == 1;
    if (arguments.has(frozen))
        alteration.frozen = frozen_argument(arguments, frozen);
    alteration.is_confirmed = arguments.confirms(confirm, table);
    alter(table, alteration);
    if (arguments.has(schedule) || arguments.has(status))
        check_scheduler(get_definition(table));
    maintain_immediate_tables();
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_refresh_stream_table) {
    enum { stream_table, force_full, upstream };
    Arguments arguments(fcinfo);
    Outcome outcome = refresh_for_user(DatumGetObjectId(arguments.get(stream_table)), arguments.flag(force_full),
                                       arguments.flag(upstream));
    maintain_immediate_tables();
    // An owner's plain refreshes are its data's traffic, and would drown the rest of the log.
    if (GetUserId() != pg::owner_of(PG_GETARG_OID(stream_table)) || arguments.flag(force_full) || audit::http_client)
        audit::record(fcinfo);
    return pg::result_row(
        fcinfo, {Int64GetDatum(outcome.refresh_id), CStringGetTextDatum(action_name(outcome.action)),
                 pg::text_or_null(pg::owns(RelationRelationId, PG_GETARG_OID(stream_table)) ? outcome.reason : nullptr),
                 Int64GetDatum(outcome.rows.inserted), Int64GetDatum(outcome.rows.deleted), duration_datum(outcome)});
}

TRICKLE_SQL_FUNCTION(trickle_drop_stream_table) {
    enum { stream_table, cascade, if_exists };
    Arguments arguments(fcinfo);
    bool exists = arguments.has(stream_table) && get_rel_name(PG_GETARG_OID(stream_table));
    if (exists || !arguments.flag(if_exists)) {
        audit::record(fcinfo);
        drop(DatumGetObjectId(arguments.get(stream_table)), arguments.flag(cascade));
    }
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_drop_stream_table_by_name) {
    enum { stream_table, cascade, if_exists };
    Arguments arguments(fcinfo);
    const char *name = arguments.string(stream_table);
    bool is_oid = *name && name[strspn(name, "0123456789")] == '\0';
    Oid table = is_oid ? DatumGetObjectId(DirectFunctionCall1(oidin, CStringGetDatum(name)))
                       : RangeVarGetRelid(makeRangeVarFromNameList(pg::parse_qualified_name(name)), NoLock,
                                          arguments.flag(if_exists));
    if (get_rel_name(table) || !arguments.flag(if_exists)) {
        audit::record(fcinfo);
        drop(table, arguments.flag(cascade));
    } else {
        ereport(NOTICE, errmsg("stream table \"%s\" does not exist, skipping", name));
    }
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_repair_stream_table) {
    require_writable("repair_stream_table()");
    bool records_failure = sees_only_commits();
    audit::record(fcinfo);
    repair(Arguments(fcinfo).operable_stream_table(0), Initiator::Manual, records_failure);
    maintain_immediate_tables();
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_verify_stream_table) {
    require_writable("verify_stream_table()");
    Request request{Arguments(fcinfo).own_stream_table(0)};
    request.afterwards = [](Request &verified, const Compiled &compiled) {
        run_as_table(compiled.definition, [&] {
            hide_session(compiled);
            auto [rows, is_of_scan_order] = engine::verify(compile(verified.table).program);
            if (is_of_scan_order)
                ereport(
                    NOTICE,
                    errmsg("stream table \"%s\" holds another of the answers that its query can give",
                           get_rel_name(verified.table)),
                    errdetail("It differs from this run of the query in " INT64_FORMAT
                              " rows, by the order in which rows were read.",
                              std::max(rows.inserted, rows.deleted)),
                    errhint(
                        "For one answer, break the ties in each ORDER BY, and sum numerics in the place of floats."));
            verified.returned = is_of_scan_order ? engine::RowCounts() : rows;
        });
    };
    refresh(request);
    maintain_immediate_tables();
    return pg::result_row(fcinfo, {Int64GetDatum(request.returned.inserted), Int64GetDatum(request.returned.deleted)});
}

TRICKLE_SQL_FUNCTION(trickle_set_capture) {
    enum { source, method };
    require_writable("set_capture()");
    Arguments arguments(fcinfo);
    Oid relation = DatumGetObjectId(arguments.get(source));
    auto wanted = static_cast<feed::Method>(arguments.keyword(method, std::span(feed::method_names, 2)));
    set_capture(relation, wanted);
    // Last, since a new slot waits for every transaction that has written.
    audit::record(fcinfo);
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_explain) {
    const Query *query = analyze_query(Arguments(fcinfo).string(0));
    plan::Circuit circuit = plan::plan_circuit(query, nullptr, plan::session_settings_for(query).span());
    pg::check_permissions(circuit.permissions);
    plan::Tuning tuning;
    plan::Workload workload = {engine::estimate};
    plan::tune(circuit, tuning, &workload);
    plan::merge_last_fold(circuit);
    return return_lines(fcinfo, plan::explain(circuit));
}

TRICKLE_SQL_FUNCTION(trickle_explain_stream_table) {
    const Compiled &compiled = compile(Arguments(fcinfo).readable_stream_table(0));
    pg::Vector<const char *> lines;
    // A plan has the values of custom settings as constants.
    if (!plan::custom_settings_in(plan::expand_views(stored_query(compiled.definition.table))).empty())
        pg::require_owner(compiled.definition.table);
    run_as_table(compiled.definition, [&] {
        lines = plan::explain(compiled.circuit());
        for (const Compiled *shared : compiled.shared) {
            lines.push_back(
                psprintf("Shared with other stream tables: %s", pg::qualified_name(shared->definition.table)));
            for (const char *line : plan::explain(shared->circuit()).span().subspan(1))
                lines.push_back(psprintf("  %s", line));
        }
    });
    return return_lines(fcinfo, lines);
}
