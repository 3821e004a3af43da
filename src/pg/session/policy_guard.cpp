#include "pg/session/policy_guard.hpp"

#include "pg/trees/nodes.hpp"

extern "C" {
#include "catalog/objectaccess.h"
#include "rewrite/rowsecurity.h"
#include "utils/rls.h"
}

namespace trickle::pg {

namespace {

struct PolicyGuard {
    /// Of the work. None is under way if it is negative.
    int trigger_depth = -1;
    /// The first with row security that it has read.
    Oid table = InvalidOid;
} policy_guard;

ExecutorStart_hook_type next_guarded_start = nullptr;
row_security_policy_hook_type next_policy_hook = nullptr;
/// Set while the guard is in that chain. It stays there if a library has joined after it.
std::optional<object_access_hook_type> next_access_hook;

int trigger_depth() {
    return DatumGetInt32(DirectFunctionCall1(pg_trigger_depth, 0));
}

bool is_in_guarded_work() {
    return policy_guard.trigger_depth >= 0 && policy_guard.trigger_depth == trigger_depth();
}

void refuse_connection_functions(ObjectAccessType access, Oid catalog, Oid object, int part, void *more) {
    bool tells_of_connection = object == F_PG_BACKEND_PID;
#if PG_VERSION_NUM >= 160000
    tells_of_connection |= object == F_SYSTEM_USER;
#endif
    if (access == OAT_FUNCTION_EXECUTE && tells_of_connection && OidIsValid(policy_guard.table) && is_in_guarded_work())
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("a stream table cannot use %s, since it reads table \"%s\", which has row security",
                       get_func_name(object), get_rel_name(policy_guard.table)),
                errhint("Use current_user in the policy and its functions. That is the stream table's owner."));
    if (object_access_hook_type next = next_access_hook.value_or(nullptr))
        next(access, catalog, object, part, more);
}

/// The planner may call a policy's functions.
List *on_policies(CmdType command, Relation table) {
    if (is_in_guarded_work())
        guard_policies_of(RelationGetRelid(table));
    return next_policy_hook ? next_policy_hook(command, table) : NIL;
}

/// For the plans that functions have kept.
void on_guarded_start(QueryDesc *query, int flags) {
    for (const RangeTblEntry *entry : each<RangeTblEntry>(is_in_guarded_work() ? query->plannedstmt->rtable : NIL))
        if (entry->rtekind == RTE_RELATION)
            guard_policies_of(entry->relid);
    (next_guarded_start ? next_guarded_start : standard_ExecutorStart)(query, flags);
}

} // namespace

void install_policy_guard() {
    next_policy_hook = std::exchange(row_security_policy_hook_restrictive, on_policies);
    next_guarded_start = std::exchange(ExecutorStart_hook, on_guarded_start);
}

void guard_policies_of(Oid table) {
    if (OidIsValid(policy_guard.table) || check_enable_rls(table, InvalidOid, true) == RLS_NONE)
        return;
    policy_guard.table = table;
    // No sooner, since with any such hook the server does not cache search paths.
    if (!next_access_hook)
        next_access_hook = std::exchange(object_access_hook, refuse_connection_functions);
}

void with_policy_guard(void (*work)(void *), void *argument) {
    const PolicyGuard outer = std::exchange(policy_guard, {trigger_depth()});
    const bool was_hooked = next_access_hook.has_value();
    PG_TRY();
    { work(argument); }
    PG_FINALLY();
    {
        policy_guard = outer;
        if (!was_hooked && object_access_hook == refuse_connection_functions)
            object_access_hook = std::exchange(next_access_hook, {}).value_or(nullptr);
    }
    PG_END_TRY();
}

} // namespace trickle::pg
