// The event trigger that sees the database through ALTER EXTENSION UPDATE, and through the time before it.
#include "feed/source.hpp"
#include "pg/events.hpp"
#include "pg/inheritance.hpp"
#include "table/definition.hpp"
#include "table/rule.hpp"
#include "feed/slot.hpp"

extern "C" {
#include "catalog/pg_inherits.h"
#include "rewrite/rewriteSupport.h"
}

namespace trickle::scheduler {

namespace {

bool is_followed(Oid relation) {
    return feed::find_source(relation) || IsDefinedRewriteRule(relation, table::rule_name);
}

bool has_followed_relative(Oid relation) {
    pg::Vector<Oid> tops = pg::ancestors_of(relation);
    tops.push_back(relation);
    return std::ranges::any_of(tops, [](Oid top) {
        return std::ranges::any_of(pg::oids(find_all_inheritors(top, NoLock, nullptr)), is_followed);
    });
}

/// DETACH CONCURRENTLY commits half way, so it cannot be refused at its end.
bool will_need_following(Node *statement) {
    if (IsA(statement, RuleStmt))
        return strcmp(castNode(RuleStmt, statement)->rulename, table::rule_name) == 0;
    if (const auto *rename = reinterpret_cast<RenameStmt *>(statement); IsA(statement, RenameStmt))
        return rename->renameType == OBJECT_RULE && strcmp(rename->subname, table::rule_name) == 0;
    if (!pg::has_command(statement, {AT_DetachPartition}))
        return false;
    Oid parent = RangeVarGetRelid(castNode(AlterTableStmt, statement)->relation, NoLock, true);
    return OidIsValid(parent) && has_followed_relative(parent);
}

/// The other event triggers stand still, so a consumer would not learn what such a command has done to its rows.
bool needs_following(const EventTriggerData &event) {
    if (strcmp(event.event, "ddl_command_start") == 0)
        return will_need_following(event.parsetree);
    if (strcmp(event.event, "sql_drop") == 0)
        return std::ranges::any_of(
            pg::relations_from("SELECT objid FROM pg_event_trigger_dropped_objects() "
                               "WHERE classid = 'pg_class'::regclass"),
            [](Oid relation) { return feed::find_source(relation) || !feed::subscriptions_of(relation).empty(); });
    return event.tag == CMDTAG_ALTER_TYPE ||
           std::ranges::any_of(pg::relations_from("SELECT objid FROM pg_event_trigger_ddl_commands() "
                                                  "WHERE classid = 'pg_class'::regclass"),
                               has_followed_relative);
}

} // namespace

TRICKLE_SQL_FUNCTION(trickle_follow_version) {
    const EventTriggerData &event = pg::event_of(fcinfo);
    if (!pg::is_installed())
        PG_RETURN_NULL();
    if (strcmp(event.event, "ddl_command_start") == 0 &&
        (IsA(event.parsetree, DropStmt) || IsA(event.parsetree, DropOwnedStmt))) {
        feed::drop_slot_with_extension();
    } else if (IsA(event.parsetree, AlterExtensionStmt)) {
        if (strcmp(castNode(AlterExtensionStmt, event.parsetree)->extname, "trickle") != 0)
            PG_RETURN_NULL();
        // This undoes an update that has come before its library.
        pg::report_other_version(ERROR);
        CacheInvalidateRelcacheAll();
        table::scheduler_hooks.tables_changed();
    } else if (pg::is_other_version() && needs_following(event)) {
        pg::report_other_version(ERROR);
    }
    PG_RETURN_NULL();
}

} // namespace trickle::scheduler
