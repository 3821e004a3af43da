// The commands with which test harnesses and bulk loaders go over all tables, ours among them.
#include "pg/ddl/events.hpp"
#include "table/definition/guard.hpp"
#include "table/immediate/maintenance.hpp"
#include "table/install.hpp"
#include "table/refresh/refresh.hpp"
#include "table/rollups/partitioning.hpp"
#include "table/rollups/safeguards.hpp"

extern "C" {
#include "catalog/heap.h"
#include "commands/tablecmds.h"
#include "tcop/utility.h"
}

namespace trickle::table {

namespace {

ProcessUtility_hook_type hook_after_truncation = nullptr;

bool is_own(const Trigger &trigger) {
    return trigger.tgisinternal && get_func_namespace(trigger.tgfoid) == pg::store_schema_oid();
}

/// The commands that do to all the table's triggers but ours what `all` does.
List *commands_for_others(const AlterTableCmd *all, std::span<const Trigger> triggers) {
    bool disables = all->subtype == AT_DisableTrigAll;
    List *commands = list_make1(pg::copy(all));
    linitial_node(AlterTableCmd, commands)->subtype = disables ? AT_DisableTrigUser : AT_EnableTrigUser;
    for (const Trigger &trigger : triggers)
        if (trigger.tgisinternal && !is_own(trigger)) {
            AlterTableCmd *command = pg::copy(all);
            command->subtype = disables ? AT_DisableTrig : AT_EnableTrig;
            command->name = pstrdup(trigger.tgname);
            commands = lappend(commands, command);
        }
    return commands;
}

/// Capture goes on through DISABLE TRIGGER ALL, so no consumer misses a change.
void spare_own_triggers(Node *node) {
    if (!pg::has_command(node, {AT_DisableTrigAll, AT_EnableTrigAll}))
        return;
    auto *statement = castNode(AlterTableStmt, node);
    Oid table = pg::owned_relation(statement->relation);
    Relation relation = OidIsValid(table) ? try_relation_open(table, AlterTableGetLockLevel(statement->cmds)) : nullptr;
    if (relation == nullptr)
        return;
    const TriggerDesc *described = CopyTriggerDesc(relation->trigdesc);
    relation_close(relation, NoLock);
    std::span<const Trigger> triggers(described ? described->triggers : nullptr,
                                      described ? described->numtriggers : 0);
    if (std::ranges::none_of(triggers, is_own))
        return;

    for (AlterTableCmd *command : pg::each<AlterTableCmd>(std::exchange(statement->cmds, NIL))) {
        bool is_for_all = command->subtype == AT_DisableTrigAll || command->subtype == AT_EnableTrigAll;
        if (is_for_all && OidIsValid(stream_table_of(table)))
            ignore_writes(table, command->subtype == AT_DisableTrigAll);
        pg::in_context(GetMemoryChunkContext(statement), [&] {
            statement->cmds =
                list_concat(statement->cmds, is_for_all ? commands_for_others(command, triggers) : list_make1(command));
        });
    }
}

/// Takes the stream tables off the command's list, and returns them. Named on their own they stay, and are refused.
pg::Vector<Oid> take_stream_tables(TruncateStmt *statement) {
    pg::Vector<Oid> tables;
    List *others = NIL;
    for (RangeVar *name : pg::each<RangeVar>(statement->relations))
        if (std::optional<Definition> definition =
                find_definition(stream_table_of(RangeVarGetRelid(name, NoLock, true)));
            definition && !definition->is_external &&
            pg_class_aclcheck(definition->table, GetUserId(), ACL_TRUNCATE) == ACLCHECK_OK)
            tables.push_back(definition->table);
        else
            others = lappend(others, name);
    if (others == NIL && !std::ranges::all_of(tables, ignores_writes))
        return {};
    statement->relations = others;
    tables.sort_distinct();
    return tables;
}

void before_truncation(const TruncateStmt *statement) {
    List *tables = NIL;
    for (RangeVar *name : pg::each<RangeVar>(statement->relations))
        if (Oid table = RangeVarGetRelid(name, NoLock, true);
            OidIsValid(table) && pg_class_aclcheck(table, GetUserId(), ACL_TRUNCATE) == ACLCHECK_OK)
            tables = lappend_oid(tables, table);
    if (statement->behavior == DROP_CASCADE)
        tables = list_concat(tables, heap_truncate_find_FKs(tables));
    before_losing_rows(pg::oids(tables).span(), false);
}

/// A stream table that is truncated with other tables is refreshed instead.
void on_truncation(PlannedStmt *plan, const char *sql, bool is_read_only, ProcessUtilityContext context,
                   ParamListInfo parameters, QueryEnvironment *environment, DestReceiver *destination,
                   QueryCompletion *completion) {
    pg::Vector<Oid> tables;
    if (IsA(plan->utilityStmt, TruncateStmt) && !XactReadOnly && !InSecurityRestrictedOperation() && pg::is_usable()) {
        plan = pg::copy(plan);
        tables = take_stream_tables(castNode(TruncateStmt, plan->utilityStmt));
        before_truncation(castNode(TruncateStmt, plan->utilityStmt));
    }
    // The writers of an IMMEDIATE table take its lock after that of its source.
    for (Oid table : tables)
        if (get_definition(table).mode != RefreshMode::Immediate)
            lock_table(table);
    (hook_after_truncation ? hook_after_truncation : standard_ProcessUtility)(
        plan, sql, is_read_only, context, parameters, environment, destination, completion);
    for (Oid table : tables) {
        require_writable("TRUNCATE");
        Request request{table};
        refresh(request);
        maintain_immediate_tables();
    }
}

} // namespace

void install_harness_hooks() {
    pg::on_ddl(pg::Event::Start, {CMDTAG_ALTER_TABLE}, spare_own_triggers);
    hook_after_truncation = std::exchange(ProcessUtility_hook, on_truncation);
}

} // namespace trickle::table
