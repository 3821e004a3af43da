// Seeing the database through ALTER EXTENSION UPDATE, and through the time before it.
#include "feed/source.hpp"
#include "pg/ddl/events.hpp"
#include "pg/ddl/ddl.hpp"
#include "table/definition/definition.hpp"
#include "table/definition/rule.hpp"
#include "feed/wal/slot.hpp"
#include "table/install.hpp"

extern "C" {
#include "catalog/pg_inherits.h"
#include "rewrite/rewriteSupport.h"
}

namespace trickle::table {

namespace {

bool is_followed(Oid relation) {
    return feed::find_source(relation) || IsDefinedRewriteRule(relation, rule_name);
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
        return strcmp(castNode(RuleStmt, statement)->rulename, rule_name) == 0;
    if (const auto *rename = reinterpret_cast<RenameStmt *>(statement); IsA(statement, RenameStmt))
        return rename->renameType == OBJECT_RULE && strcmp(rename->subname, rule_name) == 0;
    if (!pg::has_command(statement, {AT_DetachPartition}))
        return false;
    Oid parent = RangeVarGetRelid(castNode(AlterTableStmt, statement)->relation, NoLock, true);
    return OidIsValid(parent) && has_followed_relative(parent);
}

// The other handlers stand still, so a consumer would not learn what such a command has done to its rows.

void refuse_before(Node *statement) {
    if (pg::is_other_version() && will_need_following(statement))
        pg::report_other_version(ERROR);
}

void refuse_after(Node *) {
    if (pg::is_other_version() &&
        std::ranges::any_of(
            pg::relations_from(
                "SELECT objid FROM pg_event_trigger_ddl_commands() WHERE classid = 'pg_class'::regclass"),
            has_followed_relative))
        pg::report_other_version(ERROR);
}

void refuse_drops(Node *) {
    if (pg::is_other_version() &&
        std::ranges::any_of(
            pg::relations_from(
                "SELECT objid FROM pg_event_trigger_dropped_objects() WHERE classid = 'pg_class'::regclass"),
            [](Oid relation) { return feed::find_source(relation) || feed::has_subscriptions(relation); }))
        pg::report_other_version(ERROR);
}

void after_update(Node *statement) {
    if (!IsA(statement, AlterExtensionStmt) || strcmp(castNode(AlterExtensionStmt, statement)->extname, "trickle") != 0)
        return;
    // This undoes an update that has come before its library.
    pg::report_other_version(ERROR);
    CacheInvalidateRelcacheAll();
    worker::survey_at_commit();
}

} // namespace

void install_version_guards() {
    constexpr auto any = pg::Versions::Any;
    pg::on_ddl(
        pg::Event::Start, {CMDTAG_DROP_EXTENSION, CMDTAG_DROP_OWNED, CMDTAG_DROP_SCHEMA},
        [](Node *) { feed::drop_slot_with_extension(); }, any);
    pg::on_ddl(pg::Event::Start, {CMDTAG_ALTER_TABLE, CMDTAG_CREATE_RULE, CMDTAG_ALTER_RULE}, refuse_before, any);
    pg::on_ddl(pg::Event::End,
               {CMDTAG_ALTER_TABLE, CMDTAG_ALTER_FOREIGN_TABLE, CMDTAG_ALTER_VIEW, CMDTAG_ALTER_MATERIALIZED_VIEW,
                CMDTAG_CREATE_TABLE, CMDTAG_CREATE_FOREIGN_TABLE, CMDTAG_CREATE_SCHEMA},
               refuse_after, any);
    pg::on_ddl(
        pg::Event::End, {CMDTAG_ALTER_TYPE}, [](Node *) { pg::report_other_version(ERROR); }, any);
    pg::on_ddl(pg::Event::End, {CMDTAG_ALTER_EXTENSION}, after_update, any);
    pg::on_ddl(pg::Event::Drop, {}, refuse_drops, any);
}

} // namespace trickle::table
