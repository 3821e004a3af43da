// Following or refusing DDL on stream tables and their sources.
#include "feed/consumers/subscribe.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/ddl/events.hpp"
#include "pg/session/locks.hpp"
#include "table/output/consumer.hpp"
#include "table/definition/restore.hpp"
#include "table/definition/lifecycle.hpp"
#include "table/refresh/partitions.hpp"
#include "table/definition/sources.hpp"
#include "table/definition/rule.hpp"
#include "table/install.hpp"
#include "table/refresh/shared.hpp"
#include "table/definition/guard.hpp"
#include "table/rollups/partitioning.hpp"
#include "table/rollups/safeguards.hpp"
#include "table/fresh/reads.hpp"

extern "C" {
#include "commands/tablecmds.h"
}

namespace trickle::table {

namespace {

/// Calls `visit(oid)`, as the extension's owner, for each row of the query.
template <class Visit>
void each_relation(const char *query, Visit visit) {
    pg::run_as_extension_owner([&] { std::ranges::for_each(pg::relations_from(query), visit); });
}

void refuse_if_stream_table(Oid relation, const char *what) {
    if (find_definition(relation))
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("cannot change the %s of stream table \"%s\"", what, get_rel_name(relation)),
                errhint("Give it another query, with trickle.alter_stream_table()."));
}

void before_alter_table(AlterTableStmt *statement) {
    for (const AlterTableCmd *command : pg::each<AlterTableCmd>(statement->cmds))
        if (Oid table = command->subtype == AT_ChangeOwner ? pg::owned_relation(statement->relation) : InvalidOid;
            OidIsValid(table) && get_rolespec_oid(command->newowner, false) != pg::owner_of(table)) {
            refuse_if_consumed(table, "be given another owner");
            before_redefinition(table);
        }
    if (!pg::has_command(pg::node(statement), {AT_AddColumn, AT_DropColumn, AT_AlterColumnType}))
        return;
    Oid relation = pg::owned_relation(statement->relation);
    // Our own changes are made in such an operation. Any other that gets past here makes refreshes fail.
    if (!InSecurityRestrictedOperation())
        refuse_if_stream_table(relation, "columns");
    if (!OidIsValid(relation))
        return;
    set_queries_aside(relation, statement);
    release_row_type(relation);
}

void before_drop_rules(const DropStmt *statement) {
    for (List *name : pg::each<List>(statement->objects))
        if (list_length(name) > 1 && strcmp(strVal(llast(name)), rule_name) == 0)
            if (Oid table = pg::owned_relation(makeRangeVarFromNameList(list_copy_head(name, list_length(name) - 1)));
                find_definition(table)) {
                if (statement->behavior == DROP_RESTRICT)
                    refuse_if_consumed(table, "lose its rule without CASCADE");
                disown(table);
            }
}

void before_drop_tables(const DropStmt *statement) {
    pg::Vector<Oid> tables;
    for (List *name : pg::each<List>(statement->objects))
        if (Oid table = pg::owned_relation(makeRangeVarFromNameList(name)); OidIsValid(table))
            tables.push_back(table);
    before_losing_rows(tables.span(), true);
    keep_rows_of_partitions(tables.span());
}

/// The server would refuse to drop arrangements and delta relations, as partitions of the extension.
void drop_private_objects(Oid role) {
    for (const Definition &definition : all_definitions()) {
        Oid table = definition.table;
        if (pg::exists(table) && pg::owner_of(table) == role) {
            LockRelationOid(table, AccessExclusiveLock);
            drop_arrangements(table);
            stop_sharing(table);
            forget_consumers(table);
        }
        for (const Consumer &consumer : consumers_of(table))
            if (consumer.owner == role) {
                pg::lock(pg::Lock::Refresh, table, ExclusiveLock);
                remove_consumer(consumer);
            }
    }
}

void before_drop_owned(const DropOwnedStmt *statement) {
    for (const RoleSpec *name : pg::each<RoleSpec>(statement->roles))
        if (Oid role = get_rolespec_oid(name, false); has_privs_of_role(GetUserId(), role))
            drop_private_objects(role);
}

/// Otherwise a former owner could not be dropped until the next refresh.
void hand_over_arrangements(Oid table) {
    if (std::ranges::any_of(feed::subscriptions_of(table), [&](const feed::Subscription &subscription) {
            return is_shared_arrangement(subscription.source) &&
                   pg::owner_of(subscription.source) != pg::owner_of(table);
        }))
        stop_sharing(table);
    pg::Vector<Oid> parts = holders_of_rows(table);
    for (const Arrangement &arrangement : arrangements_of(table))
        parts.push_back(arrangement.relation);
    for (Oid part : parts)
        if (pg::exists(part) && pg::owner_of(part) != pg::owner_of(table))
            ATExecChangeOwner(part, pg::owner_of(table), true, AccessExclusiveLock);
    CommandCounterIncrement();
}

/// The stream tables that the command would drop, and would otherwise have to wait for.
void interrupt_dropped(Node *statement) {
    pg::Vector<Oid> tables, schemas, roles;
    const auto *drop = IsA(statement, DropStmt) ? castNode(DropStmt, statement) : nullptr;
    for (Node *name : pg::each<Node>(drop ? drop->objects : NIL))
        if (drop->removeType == OBJECT_TABLE)
            tables.push_back(pg::owned_relation(makeRangeVarFromNameList(castNode(List, name))));
        else if (Oid schema = get_namespace_oid(strVal(name), true);
                 OidIsValid(schema) && drop->behavior == DROP_CASCADE && pg::owns(NamespaceRelationId, schema))
            schemas.push_back(schema);
    for (const RoleSpec *name : pg::each<RoleSpec>(drop ? NIL : castNode(DropOwnedStmt, statement)->roles))
        if (Oid role = get_rolespec_oid(name, false); has_privs_of_role(GetUserId(), role))
            roles.push_back(role);
    for (Oid table : tables.copy())
        for (const feed::Subscription &reader :
             drop && drop->behavior == DROP_CASCADE ? feed::subscriptions_to(table) : pg::Vector<feed::Subscription>())
            tables.push_back(reader.consumer);
    for (const Definition &definition : schemas.empty() && roles.empty() ? pg::Vector<Definition>() : all_definitions())
        if (Oid table = definition.table;
            pg::exists(table) && (schemas.contains(get_rel_namespace(table)) || roles.contains(pg::owner_of(table))))
            tables.push_back(table);
    tables.sort_distinct();
    for (Oid table : tables)
        // The writers of an IMMEDIATE table take its lock after that of its source.
        if (std::optional<Definition> definition = find_definition(table);
            definition && definition->mode != RefreshMode::Immediate)
            interrupt_refreshes(table);
}

void before_ddl(Node *statement) {
    if (IsA(statement, AlterTableStmt)) {
        before_alter_table(castNode(AlterTableStmt, statement));
    } else if (IsA(statement, DropStmt) && castNode(DropStmt, statement)->removeType == OBJECT_RULE) {
        before_drop_rules(castNode(DropStmt, statement));
    } else if (IsA(statement, DropStmt) && castNode(DropStmt, statement)->removeType == OBJECT_TABLE) {
        before_drop_tables(castNode(DropStmt, statement));
    } else if (IsA(statement, DropOwnedStmt)) {
        before_drop_owned(castNode(DropOwnedStmt, statement));
    } else if (auto *rule = reinterpret_cast<RuleStmt *>(statement); IsA(statement, RuleStmt)) {
        if (rule->replace && strcmp(rule->rulename, rule_name) == 0)
            refuse_if_stream_table(pg::owned_relation(rule->relation), "rule");
    } else if (auto *rename = reinterpret_cast<RenameStmt *>(statement); IsA(statement, RenameStmt)) {
        if (rename->renameType == OBJECT_RULE && strcmp(rename->subname, rule_name) == 0)
            refuse_if_stream_table(pg::owned_relation(rename->relation), "rule");
        if (rename->renameType == OBJECT_COLUMN)
            refuse_if_consumed(pg::owned_relation(rename->relation), "have a column renamed");
    }
}

/// A partition that has left a stream table is an ordinary table.
void unguard_detached(const AlterTableStmt *statement) {
    for (const AlterTableCmd *command : pg::each<AlterTableCmd>(statement->cmds))
        if (Oid table = RangeVarGetRelid(castNode(PartitionCmd, command->def)->name, NoLock, true);
            OidIsValid(table) && guard_stamp(table) != 0)
            unguard(table);
}

void after_ddl(Node *statement) {
    if (pg::has_command(statement, {AT_DetachPartition, AT_DetachPartitionFinalize}))
        unguard_detached(castNode(AlterTableStmt, statement));
    if (IsA(statement, RuleStmt) && strcmp(castNode(RuleStmt, statement)->rulename, rule_name) == 0)
        adopt(RangeVarGetRelid(castNode(RuleStmt, statement)->relation, NoLock, false));
    if (IsA(statement, GrantStmt))
        withdraw_grants();
    if (pg::has_command(statement, {AT_AlterColumnType}))
        take_queries_back();
    if (pg::changes_families(statement) || pg::has_command(statement, {AT_SetUnLogged, AT_ChangeOwner}))
        each_relation("SELECT DISTINCT unnest(ARRAY[c.objid, i.inhrelid, i.inhparent]) "
                      "FROM pg_event_trigger_ddl_commands() c "
                      "LEFT JOIN pg_inherits i ON c.objid IN (i.inhrelid, i.inhparent) "
                      "WHERE c.classid = 'pg_class'::regclass",
                      [](Oid relation) {
                          if (!find_definition(relation))
                              return;
                          require_self_contained(relation);
                          if (get_definition(relation).partition_width)
                              guard(relation);
                          hand_over_arrangements(relation);
                          fit_loader(get_definition(relation));
                          worker::survey_at_commit();
                      });
    if (pg::changes_families(statement)) {
        if (!pg::has_command(statement, {AT_DropInherit, AT_DetachPartition}))
            each_relation("SELECT DISTINCT objid FROM pg_event_trigger_ddl_commands() WHERE object_type = 'table'",
                          feed::extend_subscriptions);
        worker::survey_at_commit();
    }
}

void forget_dropped(Node *statement) {
    each_relation(
        "SELECT objid FROM pg_event_trigger_dropped_objects() WHERE object_type = 'table' AND NOT is_temporary",
        [&](Oid relation) {
            if (IsA(statement, DropStmt) && castNode(DropStmt, statement)->behavior == DROP_RESTRICT)
                refuse_if_consumed(relation, "be dropped without CASCADE");
            if (find_definition(relation))
                forget(relation);
            // A partition can go while it is subscribed to, and so can a table behind a view that was replaced.
            if (feed::find_source(relation)) {
                feed::remove_if_unused(relation);
                worker::survey_at_commit();
            }
        });
}

} // namespace

void install_ddl_handlers() {
    pg::on_ddl(pg::Event::Start, {CMDTAG_DROP_TABLE, CMDTAG_DROP_SCHEMA, CMDTAG_DROP_OWNED}, interrupt_dropped);
    pg::on_ddl(pg::Event::Start,
               {CMDTAG_ALTER_TABLE, CMDTAG_ALTER_FOREIGN_TABLE, CMDTAG_CREATE_RULE, CMDTAG_ALTER_RULE, CMDTAG_DROP_RULE,
                CMDTAG_DROP_TABLE, CMDTAG_DROP_OWNED},
               before_ddl);
    pg::on_ddl(pg::Event::End,
               {CMDTAG_ALTER_TABLE, CMDTAG_ALTER_FOREIGN_TABLE, CMDTAG_CREATE_TABLE, CMDTAG_CREATE_FOREIGN_TABLE,
                CMDTAG_CREATE_SCHEMA, CMDTAG_CREATE_RULE, CMDTAG_GRANT},
               after_ddl);
    pg::on_ddl(pg::Event::Drop, {}, forget_dropped);
}

} // namespace trickle::table
