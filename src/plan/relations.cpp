#include "plan/relations.hpp"

#include "pg/ddl.hpp"
#include "plan/purity.hpp"

extern "C" {
#include "catalog/pg_inherits.h"
}

namespace trickle::plan {

namespace {

/// Calls `visit(query, entry)` for each table and view in the tree.
template <class Visit>
void each_relation(Query *tree, Visit visit) {
    pg::each_node(tree, [&](Node *node, int) {
        if (IsA(node, Query))
            for (RangeTblEntry *entry : pg::each<RangeTblEntry>(castNode(Query, node)->rtable))
                if (OidIsValid(entry->relid))
                    visit(castNode(Query, node), entry);
    });
}

const char *kind_obstacle(const RangeTblEntry *entry, Relation table) {
    switch (table->rd_rel->relkind) {
    case RELKIND_RELATION:
        break;
    case RELKIND_PARTITIONED_TABLE:
        return "partitioned table";
    case RELKIND_FOREIGN_TABLE:
        return "foreign table";
    case RELKIND_MATVIEW:
        return "materialized view";
    default:
        return "relation";
    }
    if (entry->relid < FirstNormalObjectId)
        return "system catalog";
    if (RelationGetNamespace(table) == get_namespace_oid("trickle_store", false))
        return "private table";
    if (table->rd_rel->relpersistence != RELPERSISTENCE_PERMANENT)
        return "unlogged table";
    if (table->rd_rel->relam != HEAP_TABLE_AM_OID)
        return "non-heap table";
    if (entry->inh && find_inheritance_children(entry->relid, NoLock) != NIL)
        return "inheritance parent";
    if (entry->securityQuals)
        return "row security on table";
    return entry->tablesample ? "TABLESAMPLE on table" : nullptr;
}

/// The stored columns behind those that a query selects of a table. Empty if it selects a system column.
std::optional<Bitmapset *> stored_columns(Oid table_oid, const Bitmapset *selected) {
    constexpr int offset = -FirstLowInvalidHeapAttributeNumber;
    if (int first = bms_next_member(selected, -1); first >= 0 && first < offset)
        return std::nullopt;
    Relation table = table_open(table_oid, AccessShareLock);
    Bitmapset *shifted = nullptr;
    for (Form_pg_attribute column : pg::live_columns(table)) {
        if (!bms_is_member(offset, selected) && !bms_is_member(column->attnum + offset, selected))
            continue;
        if (Node *expression = pg::virtual_column_expression(table, column->attnum))
            pull_varattnos(expression, 1, &shifted);
        else
            shifted = bms_add_member(shifted, column->attnum + offset);
    }
    table_close(table, NoLock);
    Bitmapset *columns = nullptr;
    for (int member : pg::members(shifted))
        if (member > offset)
            columns = bms_add_member(columns, member - offset);
    return columns;
}

} // namespace

pg::Vector<Oid> relations_read(Query *query) {
    pg::Vector<Oid> relations;
    each_relation(query, [&](Query *, RangeTblEntry *entry) {
        if (get_rel_persistence(entry->relid) == RELPERSISTENCE_TEMP)
            ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                    errmsg("a stream table cannot read temporary relation \"%s\"", get_rel_name(entry->relid)),
                    errhint("Other sessions could not refresh it. Use a permanent table."));
        bool with_children = entry->rtekind == RTE_RELATION && entry->inh;
        List *family =
            with_children ? find_all_inheritors(entry->relid, AccessShareLock, nullptr) : list_make1_oid(entry->relid);
        for (Oid relation : pg::oids(family))
            relations.intern(relation);
    });
    return relations;
}

List *permissions_needed(Query *query) {
    List *permissions = NIL;
    each_relation(query, [&](Query *owner, RangeTblEntry *entry) {
        if (pg::PermissionInfo *info = pg::permission_info(owner, entry))
            permissions = lappend(permissions, info);
    });
    return permissions;
}

const char *capture_obstacle(const RangeTblEntry *entry) {
    Relation table = relation_open(entry->relid, AccessShareLock);
    const char *kind = kind_obstacle(entry, table);
    const char *obstacle = kind ? psprintf("%s \"%s\"", kind, RelationGetRelationName(table)) : nullptr;
    relation_close(table, NoLock);
    return obstacle;
}

Stage *recompute_stage(Query *query, const char *cause) {
    Stage *stage = stage_for(Stage::Kind::Recompute, query);
    Recompute &recompute = stage->recompute;
    recompute = {
        .query = query, .cause = cause, .sources = {}, .is_polled = mutable_call_in(query) || may_print_objects(query)};
    each_relation(query, [&](Query *owner, RangeTblEntry *entry) {
        if (entry->rtekind != RTE_RELATION || entry->relkind == RELKIND_VIEW)
            return;
        std::optional<Bitmapset *> columns;
        if (capture_obstacle(entry) == nullptr)
            columns = stored_columns(entry->relid, pg::permission_info(owner, entry)->selectedCols);
        if (columns)
            add_source(recompute.sources, entry->relid, *columns);
        else
            recompute.is_polled = true;
    });
    return stage;
}

Stage *stage_for(Stage::Kind kind, const Query *query) {
    auto *stage = pg::make<Stage>(kind);
    stage->columns = pg::types_of(pg::outputs_of(query));
    for (TargetEntry *entry : pg::each<TargetEntry>(query->targetList))
        if (!entry->resjunk)
            stage->names.push_back(entry->resname ? entry->resname : "?column?");
    return stage;
}

} // namespace trickle::plan
