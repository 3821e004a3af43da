#include "relay/transformations/group_code.hpp"

#include "pg/session/identity.hpp"

namespace trickle::relay {

namespace {

Oid look_up(const Group &group, const char *name) {
    Oid function = InvalidOid;
    run_with_path(pg::owner_of(group.stream), group.search_path, [&] {
        const char *signature = std::string_view(name).ends_with(')') ? name : psprintf("%s(pg_catalog.jsonb)", name);
        function = DatumGetObjectId(DirectFunctionCall1(regprocedurein, CStringGetDatum(signature)));
    });
    Oid *arguments;
    int count;
    get_func_signature(function, &arguments, &count);
    if (count != 1 || arguments[0] != JSONBOID || get_func_prokind(function) != PROKIND_FUNCTION ||
        get_func_retset(function))
        ereport(ERROR, errcode(ERRCODE_INVALID_FUNCTION_DEFINITION),
                errmsg("a stream cannot call %s", format_procedure(function)),
                errhint("Name a plain function with one argument, of type jsonb, that returns no set."));
    if (!pg::may_execute(function, pg::owner_of(group.stream)))
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("permission denied for function %s", format_procedure(function)),
                errhint("Grant EXECUTE on it to the stream's owner."));
    return function;
}

Oid owner_of_function(Oid function) {
    return pg::form_of<FormData_pg_proc>(SearchSysCacheCopy1(PROCOID, function)).proowner;
}

} // namespace

void trust_group_functions(Group &group) {
    group.function_owners = {};
    for (const char *name : {group.handler, group.options.string("callback")})
        if (name)
            group.function_owners.push_back(owner_of_function(look_up(group, name)));
}

Oid find_group_function(const Group &group, const char *name) {
    Oid function = look_up(group, name), owner = owner_of_function(function);
    if (!group.function_owners.contains(owner) && !has_privs_of_role(owner, pg::owner_of(group.stream)))
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("function %s has another owner than when it was named for %s", format_procedure(function),
                       group.description()),
                errhint("Give it to the stream's owner, as whom it would run."));
    return function;
}

pg::NullableValue call_group_function(const Group &group, Oid function, Datum argument) {
    pg::NullableValue result;
    auto call_it = [&] {
        // Any later, deferred triggers would run as whoever commits.
        if (group.handler)
            AfterTriggerSetState(makeNode(ConstraintsSetStmt));
        FmgrInfo info;
        fmgr_info(function, &info);
        LOCAL_FCINFO(call, 1);
        InitFunctionCallInfoData(*call, &info, 1, InvalidOid, nullptr, nullptr);
        call->args[0] = {argument, false};
        if (Datum value = FunctionCallInvoke(call); !call->isnull)
            result = value;
    };
    Oid owner = pg::owner_of(group.stream);
    pg::as_session_of(owner, [&] { run_with_path(owner, group.search_path, call_it); });
    return result;
}

} // namespace trickle::relay
