#include "audit/audit.hpp"

#include "pg/catalog/catalog.hpp"
#include "pg/catalog/sequence.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/process.hpp"
#include "pg/session/roles.hpp"
#include "worker/task.hpp"

extern "C" {
#include "storage/procarray.h"
#include "common/pg_prng.h"
#include "tcop/utility.h"
}

namespace trickle::audit {

namespace {

/// These can hold values from rows, or secrets. The record says only that they were given.
constexpr std::string_view withheld_arguments[] = {"query", "definition", "options", "scope", "token"};
/// Whether the oldest record has passed the retention.
constexpr core::Microseconds look_period = 600 * core::second;
constexpr int max_shown_characters = 1000;

struct AuditRow {
    int64 id;
    TimestampTz recorded_at;
    const char *actor;
    const char *login;
    const char *client;
    const char *action;
    const char *target;
    const char *outcome;
    Datum details;
};

const pg::Catalog<AuditRow> records("audit", [](AuditRow &row, pg::Columns &column) {
    column("id", row.id);
    column("recorded_at", row.recorded_at, TIMESTAMPTZOID);
    column("actor", row.actor);
    column("login", row.login);
    column("client", row.client);
    column("action", row.action);
    column("target", row.target);
    column("outcome", row.outcome);
    column("details", row.details, JSONBOID);
});

void insert_record(const Record &record) {
    auto name_of = [](Oid role) { return OidIsValid(role) ? GetUserNameFromId(role, true) : nullptr; };
    records.insert({pg::next_in_sequence("audit_id", records.at_most({PG_INT64_MAX}).value_or(AuditRow{}).id),
                    GetCurrentTimestamp(), name_of(record.actor),
                    name_of(pg::is_background() ? record.actor : GetSessionUserId()), http_client, record.action,
                    record.target, record.outcome, record.details.jsonb()});
}

/// The limit on records is for each role and action, so that a flood of one kind pushes out no other.
constexpr const char *excess_query = R"(
    SELECT array_agg(id), jsonb_build_object(
        'records', count(*), 'first_id', min(id), 'last_id', max(id), 'past_retention', count(*) FILTER (WHERE is_old),
        'crowded', coalesce(jsonb_agg(DISTINCT kind) FILTER (WHERE NOT is_old), '[]'))::text
    FROM (
        SELECT * FROM (
            SELECT id, recorded_at < now() - %d * interval '1s' AS is_old,
                jsonb_build_object('actor', actor, 'action', action) AS kind,
                row_number() OVER (PARTITION BY actor, login, action, outcome ORDER BY id DESC) AS place
            FROM trickle_store.audit) AS each
        WHERE is_old OR place > %d ORDER BY id LIMIT 50000) AS excess)";

/// Returns whether it found anything to remove.
bool prune_some() {
    bool is_empty = true;
    pg::run_as_extension_owner([&] {
        SPI_connect();
        SPI_execute(psprintf(excess_query, retention, max_audit_records), false, 1);
        Datum ids = SPI_getbinval(SPI_tuptable->vals[0], SPI_tuptable->tupdesc, 1, &is_empty);
        if (!is_empty) {
            ArrayType *array = DatumGetArrayTypeP(ids);
            for (int64 id : std::span(reinterpret_cast<const int64 *>(ARR_DATA_PTR(array)), ARR_DIMS(array)[0]))
                records.remove({id});
            insert_record({InvalidOid,
                           "prune_audit_log",
                           nullptr,
                           "DONE",
                           {SPI_getvalue(SPI_tuptable->vals[0], SPI_tuptable->tupdesc, 2)}});
        }
        SPI_finish();
    });
    return !is_empty;
}

const char *shown_value(Datum value, Oid type) {
    if (type == REGCLASSOID && pg::exists(DatumGetObjectId(value)))
        return pg::qualified_name(DatumGetObjectId(value));
    Oid output;
    bool is_varlena;
    getTypeOutputInfo(type, &output, &is_varlena);
    return TextDatumGetCString(DirectFunctionCall2(text_left, CStringGetTextDatum(OidOutputFunctionCall(output, value)),
                                                   max_shown_characters));
}

/// A little past the retention, so that each pruning takes many records.
bool has_old_record() {
    int64 age = int64{retention} * USECS_PER_SEC;
    std::optional<AuditRow> oldest = records.at_least({0});
    return oldest && oldest->recorded_at < GetCurrentTimestamp() - age - age / 100;
}

extern const worker::Kind pruner;

worker::Round prune(const worker::Run &run) {
    bool goes_on = false, is_installed = true;
    ErrorData *error = pg::try_transaction([&] {
        pg::lock(pg::Lock::Audit, InvalidOid, ExclusiveLock);
        is_installed = pg::hold_extension();
        goes_on = is_installed && (run.is_summoned || has_old_record()) && prune_some();
    });
    if (goes_on)
        worker::Task(pruner).summon();
    return is_installed ? worker::Round::after(error ? worker::idle_period : look_period) : worker::Round{};
}

const worker::Kind pruner = {.name = "pruner", .run = prune, .survey = [] {
                                 if (pg::is_usable())
                                     worker::Task(pruner).summon_by(pg::now() + (has_old_record() ? 0 : look_period));
                             }};

} // namespace

void install() {
    worker::add_kind(pruner);
}

void record(const Record &entry) {
    insert_record(entry);
    // By chance, so that short sessions cannot dodge it.
    if (pg_prng_double(&pg_global_prng_state) * max_audit_records >= 20 && !has_old_record())
        return;
    // With no worker to be had, the caller does the work.
    if (worker::has_pool() && !worker::is_locked_out())
        worker::Task(pruner).summon_at_commit();
    else if (pg::try_lock(pg::Lock::Audit, InvalidOid, ExclusiveLock))
        prune_some();
}

void record(FunctionCallInfo fcinfo, int target_arguments) {
    const char *action = get_func_name(fcinfo->flinfo->fn_oid);
    PreventCommandIfReadOnly(psprintf("%s()", action));
    Oid *types;
    char **names, *modes;
    get_func_arg_info(SearchSysCacheCopy1(PROCOID, ObjectIdGetDatum(fcinfo->flinfo->fn_oid)), &types, &names, &modes);
    const char *target = nullptr;
    StringInfo members = makeStringInfo();
    for (int i = 0; i < PG_NARGS(); i++) {
        if (PG_ARGISNULL(i))
            continue;
        const char *value = std::ranges::count(withheld_arguments, names[i]) > 0
                                ? "(withheld)"
                                : shown_value(PG_GETARG_DATUM(i), types[i]);
        if (i < target_arguments)
            target = target ? psprintf("%s/%s", target, value) : value;
        else
            appendStringInfo(
                members, "%s\"%s\":%s", members->len > 0 ? "," : "", names[i],
                (types[i] == BOOLOID ? pg::Json::boolean(PG_GETARG_BOOL(i)) : pg::Json::string(value)).source);
    }
    record({GetUserId(), action, target, "DONE", {psprintf("{%s}", members->data)}});
}

TRICKLE_SQL_FUNCTION(trickle_keep_audit) {
    ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE), errmsg("the audit log cannot be changed"),
            errhint("Only the extension adds to it, and prunes it by trickle.audit_retention."));
    PG_RETURN_NULL();
}

} // namespace trickle::audit
