#include "table/arguments.hpp"

#include "pg/session/roles.hpp"
#include "table/definition/definition.hpp"

namespace trickle::table {

bool may_watch(Oid table) {
    return pg_class_aclcheck(table, GetUserId(), ACL_SELECT) == ACLCHECK_OK ||
           pg_attribute_aclcheck_all(table, GetUserId(), ACL_SELECT, ACLMASK_ANY) == ACLCHECK_OK ||
           pg::has_admin_role(pg::AdminRole::Viewer);
}

Oid Arguments::own_stream_table(int number) const {
    Oid table = get_definition(DatumGetObjectId(get(number))).table;
    pg::require_owner(table);
    return table;
}

Oid Arguments::operable_stream_table(int number) const {
    Definition definition = get_definition(DatumGetObjectId(get(number)));
    require_operator(definition);
    return definition.table;
}

Oid Arguments::readable_stream_table(int number) const {
    Oid table = get_definition(DatumGetObjectId(get(number))).table;
    if (!may_watch(table))
        aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_TABLE, get_rel_name(table));
    return table;
}

bool Arguments::confirms(int number, Oid table) const {
    if (!has(number))
        return false;
    const char *name = string(number);
    if (strcmp(name, get_rel_name(table)) != 0 &&
        RangeVarGetRelid(makeRangeVarFromNameList(pg::parse_qualified_name(name)), NoLock, true) != table)
        refuse(number, "it is not the table's name", "To confirm the call, give the stream table's name again.");
    return true;
}

} // namespace trickle::table
