#include "pg/audit.hpp"

#include "pg/catalog.hpp"
#include "pg/sequence.hpp"
#include "pg/locks.hpp"
#include "pg/process.hpp"
#include "pg/roles.hpp"

extern "C" {
#include "storage/procarray.h"
#include "common/pg_prng.h"
#include "tcop/utility.h"
}

namespace trickle::pg {

namespace {

/// These can hold values from rows, or secrets. The record says only that they were given.
constexpr std::string_view withheld_arguments[] = {"query", "definition", "options", "scope", "token"};
constexpr int max_shown_characters = 1000;

constexpr Catalog records("audit");

void insert_record(const AuditRecord &record) {
    auto name_of = [](Oid role) { return text_or_null(OidIsValid(role) ? GetUserNameFromId(role, true) : nullptr); };
    std::optional<Row> latest = records.nearest({Int64GetDatum(PG_INT64_MAX)}, BackwardScanDirection);
    records.insert({Int64GetDatum(next_in_sequence("audit_id", latest ? latest->int8(0) : 0)),
                    TimestampTzGetDatum(GetCurrentTimestamp()), name_of(record.actor),
                    name_of(is_background() ? record.actor : GetSessionUserId()), text_or_null(http_client),
                    CStringGetTextDatum(record.action), text_or_null(record.target),
                    CStringGetTextDatum(record.outcome), record.details.jsonb()});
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
    if (!hold_extension())
        return false;
    bool is_empty = true;
    run_as_extension_owner([&] {
        SPI_connect();
        SPI_execute(psprintf(excess_query, audit_retention, max_audit_records), false, 1);
        Datum ids = SPI_getbinval(SPI_tuptable->vals[0], SPI_tuptable->tupdesc, 1, &is_empty);
        if (!is_empty) {
            ArrayType *array = DatumGetArrayTypeP(ids);
            for (int64 id : std::span(reinterpret_cast<const int64 *>(ARR_DATA_PTR(array)), ARR_DIMS(array)[0]))
                records.remove({Int64GetDatum(id)});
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
    if (type == REGCLASSOID && exists(DatumGetObjectId(value)))
        return qualified_name(DatumGetObjectId(value));
    Oid output;
    bool is_varlena;
    getTypeOutputInfo(type, &output, &is_varlena);
    return TextDatumGetCString(DirectFunctionCall2(text_left, CStringGetTextDatum(OidOutputFunctionCall(output, value)),
                                                   max_shown_characters));
}

} // namespace

void prune_audit_log_if_old() {
    // A little past it, so that each pruning takes many records, and is not asked for at each call.
    static TimestampTz next_look = 0;
    int64 retention = int64{audit_retention} * USECS_PER_SEC;
    if (GetCurrentTimestamp() < next_look)
        return;
    std::optional<Row> oldest = records.nearest({Int64GetDatum(0)});
    if (oldest && oldest->int8(1) < GetCurrentTimestamp() - retention - retention / 100 &&
        start_for_database("pruner", MyDatabaseId))
        next_look = GetCurrentTimestamp() + std::min<int64>(retention, USECS_PER_MINUTE);
}

void audit(const AuditRecord &record) {
    insert_record(record);
    // By chance, so that neither short sessions nor rollbacks can dodge it.
    static TransactionId asked_in = InvalidTransactionId;
    if (pg_prng_double(&pg_global_prng_state) * max_audit_records >= 20)
        prune_audit_log_if_old();
    // With no room for a process, the caller does the work.
    else if (std::exchange(asked_in, GetTopTransactionId()) != GetTopTransactionId() &&
             !start_for_database("pruner", MyDatabaseId, asked_in) && try_lock(Lock::Audit, InvalidOid, ExclusiveLock))
        prune_some();
}

void audit(FunctionCallInfo fcinfo, int target_arguments) {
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
            appendStringInfo(members, "%s\"%s\":%s", members->len > 0 ? "," : "", names[i],
                             (types[i] == BOOLOID ? Json::boolean(PG_GETARG_BOOL(i)) : Json::string(value)).source);
    }
    audit({GetUserId(), action, target, "DONE", {psprintf("{%s}", members->data)}});
}

TRICKLE_SQL_FUNCTION(trickle_keep_audit) {
    ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE), errmsg("the audit log cannot be changed"),
            errhint("Only the extension adds to it, and prunes it by trickle.audit_retention."));
    PG_RETURN_NULL();
}

} // namespace trickle::pg

extern "C" PGDLLEXPORT void trickle_pruner_main(Datum database) {
    using namespace trickle;
    pg::connect(DatumGetObjectId(database));
    // The caller's records count only once it has committed. The next call sees to those of one that takes long.
    TransactionId caller = pg::own_number();
    for (int left = 250; left > 0 && TransactionIdIsValid(caller) && TransactionIdIsInProgress(caller); left--)
        pg::sleep_until(pg::now() + 20 * core::millisecond);
    // A pruner that is at work may have looked before that commit, so this one waits for its turn.
    for (bool goes_on = true; goes_on;)
        pg::in_transaction([&] {
            pg::lock(pg::Lock::Audit, InvalidOid, ExclusiveLock);
            goes_on = pg::prune_some();
        });
}
