#include "pg/ddl.hpp"

#include "pg/catalog.hpp"
#include "pg/roles.hpp"

extern "C" {
#include "catalog/toasting.h"
#include "commands/tablecmds.h"
}

namespace trickle::pg {

void run_sql(const char *format, ...) {
    StringInfoData statement;
    initStringInfo(&statement);
    for (int needed = 1; needed > 0;) {
        enlargeStringInfo(&statement, needed);
        va_list arguments;
        va_start(arguments, format);
        needed = appendStringInfoVA(&statement, format, arguments);
        va_end(arguments);
    }
    SPI_connect();
    if (int status = SPI_execute(statement.data, false, 0); status < 0)
        elog(ERROR, "could not run \"%s\": %s", statement.data, SPI_result_code_string(status));
    SPI_finish();
}

ColumnDef *column_definition(const char *name, ColumnType type) {
    return makeColumnDef(name, type.type, type.typmod, type.collation);
}

DefElem *storage_option(const char *name, const char *value) {
    return makeDefElem(pstrdup(name), node(makeString(pstrdup(value))), -1);
}

Oid create_relation(RangeVar *name, List *columns, char kind, Oid owner, List *options) {
    CreateStmt *statement = makeNode(CreateStmt);
    statement->relation = name;
    statement->tableElts = columns;
    statement->options = options;
    if (kind == RELKIND_RELATION)
        statement->accessMethod = pstrdup("heap");
    Oid relation = DefineRelation(statement, kind, owner, nullptr, nullptr).objectId;
    CommandCounterIncrement();
    if (kind == RELKIND_RELATION)
        NewRelationCreateToastTable(relation, 0);
    return relation;
}

Oid create_private_relation(const char *prefix, Oid parent, DependencyType dependency, List *columns, char kind,
                            Oid owner, List *options) {
    ObjectAddress child{RelationRelationId, InvalidOid, 0};
    run_as_extension_owner([&] {
        char *name = ChooseRelationName(prefix, psprintf("%u", parent), "n", store_schema_oid(), false);
        child.objectId = create_relation(makeRangeVar(pstrdup(store_schema), name, -1), columns, kind, owner, options);
    });
    ObjectAddress parent_address{RelationRelationId, parent, 0};
    recordDependencyOn(&child, &parent_address, dependency);
    CommandCounterIncrement();
    return child.objectId;
}

void drop_object(Oid catalog, Oid object) {
    if (catalog == RelationRelationId && !SearchSysCacheExists1(RELOID, ObjectIdGetDatum(object)))
        return;
    // An internal dependency would forbid dropping the object without its parent.
    deleteDependencyRecordsForClass(catalog, object, RelationRelationId, DEPENDENCY_INTERNAL);
    CommandCounterIncrement();
    ObjectAddress address{catalog, object, 0};
    performDeletion(&address, DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
    CommandCounterIncrement();
}

Oid find_function(const char *schema, const char *name, std::initializer_list<Oid> argument_types) {
    // LookupFuncName would need USAGE on the schema.
    oidvector *types = buildoidvector(argument_types.begin(), static_cast<int>(argument_types.size()));
    Oid function = GetSysCacheOid3(PROCNAMEARGSNSP, Anum_pg_proc_oid, CStringGetDatum(name), PointerGetDatum(types),
                                   ObjectIdGetDatum(get_namespace_oid(schema, false)));
    if (!OidIsValid(function))
        elog(ERROR, "function %s.%s does not exist", schema, name);
    return function;
}

void create_trigger(Oid table, const char *function, int16 timing, int16 events, bool for_each_row) {
    CreateTrigStmt *statement = makeNode(CreateTrigStmt);
    statement->trigname = psprintf("trickle_%s", function);
    statement->row = for_each_row;
    statement->timing = timing;
    statement->events = events;
    CreateTriggerFiringOn(statement, nullptr, table, InvalidOid, InvalidOid, InvalidOid,
                          find_function(store_schema, function, {}), InvalidOid, nullptr, true, false,
                          TRIGGER_FIRES_ALWAYS);
    CommandCounterIncrement();
}

Vector<Trigger> find_triggers(Relation table, const char *function) {
    Oid function_oid = find_function(store_schema, function, {});
    Vector<Trigger> found;
    if (const TriggerDesc *triggers = table->trigdesc)
        for (const Trigger &trigger : std::span(triggers->triggers, triggers->numtriggers))
            if (trigger.tgisinternal && trigger.tgfoid == function_oid)
                found.push_back(trigger);
    return found;
}

Vector<Form_pg_attribute> live_columns(Relation relation) {
    TupleDesc columns = CreateTupleDescCopyConstr(RelationGetDescr(relation));
    Vector<Form_pg_attribute> live;
    for (int i = 0; i < columns->natts; i++)
        if (!TupleDescAttr(columns, i)->attisdropped)
            live.push_back(TupleDescAttr(columns, i));
    return live;
}

} // namespace trickle::pg
