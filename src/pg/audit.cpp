#include "pg/audit.hpp"

#include "pg/catalog.hpp"
#include "pg/sequence.hpp"

extern "C" {
#include "tcop/utility.h"
}

namespace trickle::pg {

namespace {

/// These can hold values from rows, or secrets. The record says only that they were given.
constexpr std::string_view withheld_arguments[] = {"query", "definition", "options", "scope", "token"};
constexpr int max_shown_characters = 1000;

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

void audit(const AuditRecord &record) {
    auto name_of = [](Oid role) { return text_or_null(OidIsValid(role) ? GetUserNameFromId(role, true) : nullptr); };
    Catalog("audit").insert({Int64GetDatum(next_in_sequence("audit_id")), TimestampTzGetDatum(GetCurrentTimestamp()),
                             name_of(record.actor), name_of(http_client ? record.actor : GetSessionUserId()),
                             text_or_null(http_client), CStringGetTextDatum(record.action), text_or_null(record.target),
                             CStringGetTextDatum(record.outcome), record.details.jsonb()});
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
            errhint("Only the extension's functions add to it, and nothing takes from it."));
    PG_RETURN_NULL();
}

} // namespace trickle::pg
