// A materialized view is stored as a table is, so it becomes one in place. It keeps its OID, and with that everything
// that refers to it: indexes, grants, comments, statistics, views and functions.
#include "table/definition/convert.hpp"

#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/snapshots.hpp"
#include "plan/dependencies/relations.hpp"
#include "table/definition/lifecycle.hpp"
#include "table/definition/replacement.hpp"
#include "table/definition/rule.hpp"
#include "table/refresh/upstream.hpp"

extern "C" {
#include "catalog/pg_publication.h"
#include "commands/tablecmds.h"
}

namespace trickle::table {

namespace {

void require_convertible(Relation view) {
    const char *name = RelationGetRelationName(view);
    if (view->rd_rel->relkind != RELKIND_MATVIEW)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE), errmsg("\"%s\" is not a materialized view", name),
                errhint(find_definition(RelationGetRelid(view))
                            ? "It is a stream table already."
                            : "To follow any other query, call trickle.create_stream_table()."));
    if (view->rd_rel->relam != HEAP_TABLE_AM_OID)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("cannot convert materialized view \"%s\", whose access method is not heap", name),
                errhint("Change that with ALTER MATERIALIZED VIEW ... SET ACCESS METHOD heap."));
    if (OidIsValid(getExtensionOfObject(RelationRelationId, RelationGetRelid(view))))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("cannot convert materialized view \"%s\", which belongs to an extension", name),
                errhint("Call trickle.create_stream_table() with its query and another name."));
    CheckTableNotInUse(view, "convert_materialized_view()");
}

/// The first fill replaces the rows that the transaction sees, so it must see just those that there are.
void require_rows_in_sight(Relation view) {
    Snapshot own = GetTransactionSnapshot(), latest = GetLatestSnapshot();
    TableScanDesc scan = table_beginscan(view, SnapshotAny, 0, nullptr);
    for (HeapTuple row; (row = heap_getnext(scan, ForwardScanDirection)) != nullptr;) {
        Buffer page = reinterpret_cast<HeapScanDesc>(scan)->rs_cbuf;
        LockBuffer(page, BUFFER_LOCK_SHARE);
        bool is_same = HeapTupleSatisfiesVisibility(row, own, page) == HeapTupleSatisfiesVisibility(row, latest, page);
        LockBuffer(page, BUFFER_LOCK_UNLOCK);
        if (!is_same)
            pg::snapshot_too_old("The materialized view was refreshed after this transaction began.");
    }
    table_endscan(scan);
}

Relation open_convertible(Oid view, LOCKMODE mode) {
    Relation relation = try_relation_open(view, mode);
    if (relation == nullptr)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE), errmsg("materialized view with OID %u does not exist", view));
    pg::require_owner(view);
    require_convertible(relation);
    return relation;
}

pg::Vector<pg::RelationLock> locks_to_convert(Oid view) {
    pg::Vector<pg::RelationLock> locks = {{view, AccessExclusiveLock}};
    Relation relation = open_convertible(view, AccessShareLock);
    Oid owner = relation->rd_rel->relowner;
    relation_close(relation, NoLock);
    pg::Vector<Oid> upstream;
    for (Oid source : plan::relations_read(plan::expand_views(view_query(view))))
        if (find_definition(source)) {
            if (pg_class_aclcheck(source, owner, ACL_SELECT) == ACLCHECK_OK)
                upstream.push_back(source);
        } else if ((get_rel_relkind(source) == RELKIND_PARTITIONED_TABLE || !plan::capture_obstacle(source)) &&
                   pg_class_aclcheck(source, owner, ACL_TRIGGER) == ACLCHECK_OK) {
            locks.push_back({source, ShareRowExclusiveLock});
        }
    for (Oid table : subscribed_closure(upstream.span()))
        locks.push_back({table, ExclusiveLock, pg::Lock::Refresh});
    return locks;
}

/// One application writes to a source and then reads the view, and another does the reverse. Neither may deadlock.
void lock_with_sources(Oid view) {
    pg::Vector<pg::RelationLock> locks;
    if (ErrorData *error = pg::peek([&] { locks = locks_to_convert(view); }))
        ReThrowError(error);
    pg::lock_together(locks.span());
}

/// The view's columns may have been renamed. The text of a set operation has the names in its first arm.
void name_outputs(Query *query, std::span<const Form_pg_attribute> columns) {
    check_stack_depth();
    for (TargetEntry *entry : pg::each<TargetEntry>(query->targetList))
        if (!entry->resjunk)
            entry->resname = pstrdup(NameStr(columns[entry->resno - 1]->attname));
    Node *arm = query->setOperations;
    while (arm && IsA(arm, SetOperationStmt))
        arm = castNode(SetOperationStmt, arm)->larg;
    if (arm)
        name_outputs(rt_fetch(castNode(RangeTblRef, arm)->rtindex, query->rtable)->subquery, columns);
}

void warn_if_published(Oid view) {
    List *publications = list_concat(GetSchemaPublications(get_rel_namespace(view)), GetAllTablesPublications());
    if (publications != NIL)
        ereport(WARNING,
                errmsg("publication \"%s\" now includes \"%s\"",
                       get_publication_name(linitial_oid(publications), false), get_rel_name(view)),
                errhint("Give each subscriber a table of that name, or it will stop."));
}

Query *query_to_follow(Oid view, LOCKMODE mode) {
    Relation relation = open_convertible(view, mode);
    if (IsolationUsesXactSnapshot())
        require_rows_in_sight(relation);
    Query *query = view_query(view);
    name_outputs(query, pg::live_columns(relation).span());
    relation_close(relation, NoLock);
    plan::refuse_unless_read_only(query);
    return query;
}

void become_stream_table(const Definition &definition, const Query *query) {
    drop_view_rule(definition.table);
    pg::make_plain_table(definition.table);
    follow_query(definition, query);
}

bool is_converted_beside(Oid view, const Definition &options) {
    bool is_so = false;
    // The other way has to start with no lock.
    if (!IsolationUsesXactSnapshot())
        pg::peek([&] {
            const Query *query = query_to_follow(view, AccessShareLock);
            is_so = can_be_replaced(view) && may_hold_up_users(as_new(options, view, query), query);
        });
    return is_so;
}

} // namespace

void convert(Oid view, const Definition &options) {
    pg::require_owner(view);
    if (is_converted_beside(view, options)) {
        const Query *query = query_to_follow(view, ShareUpdateExclusiveLock);
        Definition definition = as_new(options, view, query);
        Replacement replacement(definition, query, Naming::AsInTable);
        replacement.when_free([&] {
            become_stream_table(definition, query);
            replacement.take_over("first fill");
        });
        return;
    }
    lock_with_sources(view);
    const Query *query = query_to_follow(view, AccessExclusiveLock);
    Definition definition = as_new(options, view, query);
    become_stream_table(definition, query);
    establish(definition, true, "first fill");
    warn_if_published(view);
}

} // namespace trickle::table
