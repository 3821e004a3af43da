#include "pg/session/roles.hpp"

#include "pg/catalog/catalog.hpp"

namespace trickle::pg {

Oid owner_of(Oid relation) {
    HeapTuple tuple = SearchSysCache1(RELOID, ObjectIdGetDatum(relation));
    if (!HeapTupleIsValid(tuple))
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE), errmsg("relation with OID %u does not exist", relation),
                errhint("Name a table, or give the OID of one."));
    Oid owner = form_of<FormData_pg_class>(tuple).relowner;
    ReleaseSysCache(tuple);
    return owner;
}

void require_owner(Oid relation) {
    if (!has_privs_of_role(GetUserId(), owner_of(relation)))
        aclcheck_error(ACLCHECK_NOT_OWNER, OBJECT_TABLE, get_rel_name(relation));
}

Oid extension_owner() {
    HeapTuple tuple = SearchSysCache1(NAMESPACEOID, ObjectIdGetDatum(store_schema_oid()));
    if (!HeapTupleIsValid(tuple))
        elog(ERROR, "cache lookup failed for schema %s", store_schema);
    Oid owner = form_of<FormData_pg_namespace>(tuple).nspowner;
    ReleaseSysCache(tuple);
    return owner;
}

bool has_admin_role(AdminRole admin_role) {
    return superuser() ||
           std::ranges::any_of(std::span(admin_role_names).subspan(static_cast<int>(admin_role)), [](const char *name) {
               Oid role = get_role_oid(name, true);
               return OidIsValid(role) && has_privs_of_role(GetUserId(), role);
           });
}

void require_admin_role(AdminRole admin_role, const char *action) {
    if (!has_admin_role(admin_role))
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE), errmsg("permission denied to %s", action),
                errhint("That takes the role %s.", admin_role_names[static_cast<int>(admin_role)]));
}

/// Null for none.
TRICKLE_SQL_FUNCTION(trickle_duty) {
    for (AdminRole admin_role : {AdminRole::Admin, AdminRole::Operator, AdminRole::Viewer})
        if (has_admin_role(admin_role))
            return CStringGetTextDatum(admin_role_names[static_cast<int>(admin_role)]);
    PG_RETURN_NULL();
}

} // namespace trickle::pg
