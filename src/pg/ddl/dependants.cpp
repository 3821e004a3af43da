#include "pg/ddl/dependants.hpp"

#include "pg/catalog/catalog.hpp"

extern "C" {
#include "catalog/pg_depend.h"
#include "catalog/pg_rewrite.h"
}

namespace trickle::pg {

Vector<Oid> dependants_of(ObjectAddress object, Oid catalog) {
    Vector<Oid> found;
    Relation table = table_open(DependRelationId, AccessShareLock);
    ScanKeyData keys[3];
    ScanKeyInit(&keys[0], Anum_pg_depend_refclassid, BTEqualStrategyNumber, F_OIDEQ, object.classId);
    ScanKeyInit(&keys[1], Anum_pg_depend_refobjid, BTEqualStrategyNumber, F_OIDEQ, object.objectId);
    ScanKeyInit(&keys[2], Anum_pg_depend_refobjsubid, BTEqualStrategyNumber, F_INT4EQ, object.objectSubId);
    SysScanDesc scan =
        systable_beginscan(table, DependReferenceIndexId, true, nullptr, object.objectSubId ? 3 : 2, keys);
    while (HeapTuple row = systable_getnext(scan))
        if (const auto &dependency = form_of<FormData_pg_depend>(row);
            !OidIsValid(catalog) || dependency.classid == catalog)
            found.push_back(dependency.objid);
    systable_endscan(scan);
    table_close(table, AccessShareLock);
    found.sort_distinct();
    return found;
}

Vector<Oid> readers_of(Oid relation, const char *rule, AttrNumber column) {
    Vector<Oid> readers;
    for (Oid each : dependants_of({RelationRelationId, relation, column}, RewriteRelationId))
        each_system_row(RewriteRelationId, RewriteOidIndexId, Anum_pg_rewrite_oid, each, nullptr, [&](HeapTuple row) {
            if (const auto &form = form_of<FormData_pg_rewrite>(row);
                form.ev_class != relation && (!rule || strcmp(NameStr(form.rulename), rule) == 0))
                readers.push_back(form.ev_class);
        });
    readers.sort_distinct();
    return readers;
}

bool is_built_on(Oid relation, Oid base) {
    Vector<Oid> reached = {base};
    for (int i = 0; i < reached.size() && !reached.contains(relation); i++)
        for (Oid reader : readers_of(reached[i]))
            reached.intern(reader);
    return reached.contains(relation);
}

} // namespace trickle::pg
