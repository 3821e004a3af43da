#include "pg/ddl/events.hpp"

#include "pg/catalog/catalog.hpp"
#include "pg/session/roles.hpp"

namespace trickle::pg {

namespace {

constexpr std::string_view event_names[] = {"ddl_command_start", "ddl_command_end", "sql_drop", "table_rewrite"};

struct Handler {
    Event event;
    Vector<CommandTag> tags;
    void (*handle)(Node *);
    Versions versions;
};

Vector<Handler> handlers;

} // namespace

void on_ddl(Event event, std::initializer_list<CommandTag> tags, void (*handle)(Node *), Versions versions) {
    in_context(TopMemoryContext, [&] { handlers.push_back({event, tags, handle, versions}); });
}

void dispatch_ddl(FunctionCallInfo fcinfo) {
    if (!CALLED_AS_EVENT_TRIGGER(fcinfo))
        ereport(ERROR, errcode(ERRCODE_E_R_I_E_EVENT_TRIGGER_PROTOCOL_VIOLATED),
                errmsg("function was not called as an event trigger"));
    const auto &fired = *reinterpret_cast<EventTriggerData *>(fcinfo->context);
    if (!is_installed())
        return;
    bool is_own_version = !is_other_version();
    for (const Handler &handler : handlers)
        if (event_names[static_cast<int>(handler.event)] == fired.event &&
            (handler.tags.empty() || handler.tags.contains(fired.tag)) &&
            (is_own_version || handler.versions == Versions::Any)) {
            handler.handle(fired.parsetree);
            CommandCounterIncrement();
        }
}

TRICKLE_SQL_FUNCTION(trickle_on_ddl) {
    dispatch_ddl(fcinfo);
    PG_RETURN_NULL();
}

namespace {

template <class Convert>
auto first_column_of(const char *query, Convert convert) {
    MemoryContext context = CurrentMemoryContext;
    Vector<decltype(convert(Datum{}))> values;
    run_as_extension_owner([&] {
        SPI_connect();
        SPI_execute(query, false, 0);
        for (SPITupleTable *found = SPI_tuptable; HeapTuple row : std::span(found->vals, found->numvals)) {
            bool is_null;
            Datum value = SPI_getbinval(row, found->tupdesc, 1, &is_null);
            if (!is_null)
                in_context(context, [&] { values.push_back(convert(value)); });
        }
        SPI_finish();
    });
    return values;
}

} // namespace

Vector<Oid> relations_from(const char *query) {
    return first_column_of(query, [](Datum value) { return DatumGetObjectId(value); });
}

Vector<const char *> texts_from(const char *query) {
    return first_column_of(query, [](Datum value) -> const char * { return TextDatumGetCString(value); });
}

Oid owned_relation(const RangeVar *name) {
    Oid relation = RangeVarGetRelid(name, NoLock, true);
    return OidIsValid(relation) && owns(RelationRelationId, relation) ? relation : InvalidOid;
}

bool has_command(const Node *statement, std::initializer_list<AlterTableType> types) {
    return IsA(statement, AlterTableStmt) &&
           std::ranges::any_of(
               each<AlterTableCmd>(reinterpret_cast<const AlterTableStmt *>(statement)->cmds),
               [&](const AlterTableCmd *command) { return std::ranges::count(types, command->subtype); });
}

bool changes_families(Node *statement) {
    if (IsA(statement, CreateStmt) || IsA(statement, CreateForeignTableStmt))
        return reinterpret_cast<CreateStmt *>(statement)->inhRelations != NIL;
    return has_command(statement, {AT_AddInherit, AT_DropInherit, AT_AttachPartition, AT_DetachPartition,
                                   AT_DetachPartitionFinalize}) ||
           (IsA(statement, CreateSchemaStmt) && castNode(CreateSchemaStmt, statement)->schemaElts != NIL);
}

Vector<Oid> disinherited_parents(Node *statement) {
    Vector<Oid> parents;
    if (IsA(statement, AlterTableStmt))
        for (const AlterTableCmd *command : each<AlterTableCmd>(castNode(AlterTableStmt, statement)->cmds))
            if (command->subtype == AT_DropInherit)
                parents.push_back(RangeVarGetRelid(castNode(RangeVar, command->def), NoLock, true));
    return parents;
}

} // namespace trickle::pg
