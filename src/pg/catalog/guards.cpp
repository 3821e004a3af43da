#include "pg/catalog/guards.hpp"

#include "pg/catalog/catalog.hpp"
#include "pg/trees/nodes.hpp"
#include "pg/session/roles.hpp"

extern "C" {
#include "catalog/pg_depend.h"
}

namespace trickle::pg {

namespace {

ExecutorStart_hook_type next_start_hook = nullptr;

bool is_own_toast_table(Oid toast) {
    Oid table = InvalidOid, extension = get_extension_oid("trickle", true);
    each_system_row(DependRelationId, DependDependerIndexId, Anum_pg_depend_classid, RelationRelationId, nullptr,
                    [&](HeapTuple row) {
                        if (const auto &dependency = form_of<FormData_pg_depend>(row); dependency.objid == toast)
                            table = dependency.refobjid;
                    });
    return OidIsValid(extension) && getExtensionOfObject(RelationRelationId, table) == extension;
}

void refuse_own_toast_tables(QueryDesc *query, int flags) {
    for (const RangeTblEntry *entry : each<RangeTblEntry>(query->plannedstmt->rtable))
        if (entry->relkind == RELKIND_TOASTVALUE && !superuser() && is_own_toast_table(entry->relid))
            aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_TABLE, get_rel_name(entry->relid));
    (next_start_hook ? next_start_hook : standard_ExecutorStart)(query, flags);
}

} // namespace

void install_guards() {
    next_start_hook = std::exchange(ExecutorStart_hook, refuse_own_toast_tables);
}

bool is_granted_select(Oid relation, Oid role) {
    HeapTuple tuple = SearchSysCacheCopy1(RELOID, ObjectIdGetDatum(relation));
    if (tuple == nullptr || superuser_arg(role))
        return tuple != nullptr;
    Oid owner = form_of<FormData_pg_class>(tuple).relowner;
    bool is_default;
    Datum grants = SysCacheGetAttr(RELOID, tuple, Anum_pg_class_relacl, &is_default);
    return aclmask(is_default ? acldefault(OBJECT_TABLE, owner) : DatumGetAclP(grants), role, owner, ACL_SELECT,
                   ACLMASK_ANY) != 0;
}

TRICKLE_SQL_FUNCTION(trickle_is_granted_select) {
    PG_RETURN_BOOL(is_granted_select(PG_GETARG_OID(0)));
}

TRICKLE_SQL_FUNCTION(trickle_refuse_view_write) {
    ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE), errmsg("the views of trickle cannot be changed"),
            errhint("Call the extension's functions instead."));
    PG_RETURN_NULL();
}

} // namespace trickle::pg
