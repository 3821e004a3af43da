// The event trigger that sees the database through ALTER EXTENSION UPDATE, and through the time before it.
#include "feed/source.hpp"
#include "pg/events.hpp"
#include "table/definition.hpp"
#include "table/rule.hpp"

namespace trickle::scheduler {

namespace {

bool is_known_to_feed(Oid relation) {
    return feed::find_source(relation) || !feed::subscriptions_of(relation).empty();
}

/// The other event triggers stand still, so a consumer would not learn what such a command has done to its rows.
bool needs_following(const EventTriggerData &event) {
    if (event.tag == CMDTAG_CREATE_RULE)
        return strcmp(castNode(RuleStmt, event.parsetree)->rulename, table::rule_name) == 0;
    return event.tag == CMDTAG_ALTER_TYPE ||
           std::ranges::any_of(
               pg::relations_from(
                   strcmp(event.event, "sql_drop") == 0
                       ? "SELECT objid FROM pg_event_trigger_dropped_objects() WHERE classid = 'pg_class'::regclass"
                       : "WITH RECURSIVE family AS (SELECT objid FROM pg_event_trigger_ddl_commands() "
                         "UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = objid) TABLE family"),
               is_known_to_feed);
}

} // namespace

TRICKLE_SQL_FUNCTION(trickle_follow_version) {
    const EventTriggerData &event = pg::event_of(fcinfo);
    if (!pg::is_installed())
        PG_RETURN_NULL();
    if (IsA(event.parsetree, AlterExtensionStmt)) {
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
