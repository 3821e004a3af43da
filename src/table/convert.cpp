// A materialized view is stored as a table is, so it becomes one in place. It keeps its OID, and with that everything
// that refers to it: indexes, grants, comments, statistics, views and functions.
#include "table/convert.hpp"

#include "pg/ddl.hpp"
#include "pg/snapshots.hpp"
#include "plan/circuit.hpp"
#include "table/lifecycle.hpp"
#include "table/rule.hpp"

extern "C" {
#include "catalog/pg_am.h"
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

} // namespace

void convert(Oid view, const Definition &definition) {
    pg::require_owner(view);
    Relation relation = try_relation_open(view, AccessExclusiveLock);
    if (relation == nullptr)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE), errmsg("materialized view with OID %u does not exist", view));
    pg::require_owner(view);
    require_convertible(relation);
    if (IsolationUsesXactSnapshot())
        require_rows_in_sight(relation);
    pg::Vector<Form_pg_attribute> columns = pg::live_columns(relation);
    relation_close(relation, NoLock);

    Query *query = take_view_query(view);
    plan::refuse_unless_read_only(query);
    // The view's columns may have been renamed.
    for (TargetEntry *entry : pg::each<TargetEntry>(query->targetList))
        if (!entry->resjunk)
            entry->resname = NameStr(columns[entry->resno - 1]->attname);
    pg::make_plain_table(view);
    follow_query(view, query, definition, true);
}

} // namespace trickle::table
