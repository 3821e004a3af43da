// The event triggers, which follow or refuse DDL on stream tables.
#include "feed/source.hpp"
#include "pg/nodes.hpp"
#include "table/lifecycle.hpp"

extern "C" {
#include "catalog/pg_inherits.h"
#include "commands/event_trigger.h"
#include "commands/tablecmds.h"
}

using namespace trickle;
using namespace trickle::table;

namespace {

const EventTriggerData &event_of(FunctionCallInfo fcinfo) {
    if (!CALLED_AS_EVENT_TRIGGER(fcinfo))
        ereport(ERROR, errcode(ERRCODE_E_R_I_E_EVENT_TRIGGER_PROTOCOL_VIOLATED),
                errmsg("function was not called as an event trigger"));
    return *reinterpret_cast<EventTriggerData *>(fcinfo->context);
}

/// Calls `visit(oid)`, as the extension's owner, for each row of the query.
template <class Visit>
void each_relation(const char *query, Visit visit) {
    if (!pg::is_installed())
        return;
    pg::run_as_extension_owner([&] {
        SPI_connect();
        SPI_execute(query, false, 0);
        for (SPITupleTable *found = SPI_tuptable; HeapTuple row : std::span(found->vals, found->numvals)) {
            bool is_null;
            Datum relation = SPI_getbinval(row, found->tupdesc, 1, &is_null);
            if (!is_null)
                visit(DatumGetObjectId(relation));
        }
        SPI_finish();
    });
}

/// Lets most DDL pass without a query.
bool may_concern_stream_table(Node *statement) {
    if (IsA(statement, AlterTableStmt))
        return std::ranges::any_of(pg::each<AlterTableCmd>(castNode(AlterTableStmt, statement)->cmds),
                                   [](const AlterTableCmd *command) {
                                       AlterTableType type = command->subtype;
                                       return type == AT_SetUnLogged || type == AT_AddInherit ||
                                              type == AT_AttachPartition || type == AT_ChangeOwner;
                                   });
    if (IsA(statement, CreateStmt) || IsA(statement, CreateForeignTableStmt)) {
        const auto *create = reinterpret_cast<CreateStmt *>(statement);
        return create->inhRelations != NIL && create->partbound == nullptr;
    }
    return IsA(statement, CreateSchemaStmt) && castNode(CreateSchemaStmt, statement)->schemaElts != NIL;
}

/// Raises if the table's rows could change without a refresh.
void require_self_contained(Oid table) {
    if (get_rel_persistence(table) != RELPERSISTENCE_PERMANENT)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("stream table \"%s\" cannot be unlogged", get_rel_name(table)),
                errhint("Leave it logged: a crash would empty it, but keep its place in the feed."));
    if (has_superclass(table) || find_inheritance_children(table, NoLock) != NIL)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("stream table \"%s\" cannot be a partition, a parent or a child", get_rel_name(table)),
                errhint("Combine it with other tables in a view, with UNION ALL."));
}

/// Otherwise a former owner could not be dropped until the next refresh.
void hand_over_arrangements(Oid table) {
    for (const Arrangement &arrangement : arrangements_of(table))
        if (get_rel_name(arrangement.relation) && pg::owner_of(arrangement.relation) != pg::owner_of(table))
            ATExecChangeOwner(arrangement.relation, pg::owner_of(table), true, AccessExclusiveLock);
    CommandCounterIncrement();
}

} // namespace

TRICKLE_SQL_FUNCTION(trickle_check_altered) {
    if (may_concern_stream_table(event_of(fcinfo).parsetree))
        each_relation("SELECT DISTINCT unnest(ARRAY[c.objid, i.inhrelid, i.inhparent]) "
                      "FROM pg_event_trigger_ddl_commands() c "
                      "LEFT JOIN pg_inherits i ON c.objid IN (i.inhrelid, i.inhparent) "
                      "WHERE c.classid = 'pg_class'::regclass",
                      [](Oid relation) {
                          if (!find_definition(relation))
                              return;
                          require_self_contained(relation);
                          hand_over_arrangements(relation);
                      });
    PG_RETURN_NULL();
}

TRICKLE_SQL_FUNCTION(trickle_forget_dropped) {
    event_of(fcinfo);
    each_relation(
        "SELECT objid FROM pg_event_trigger_dropped_objects() WHERE object_type = 'table' AND NOT is_temporary",
        [](Oid relation) {
            if (find_definition(relation))
                forget(relation);
            // A table behind a view that was replaced can go while a subscription to it is still on record.
            if (feed::find_source(relation))
                feed::remove_source(relation);
        });
    PG_RETURN_NULL();
}
