#include "table/fresh/locks.hpp"

#include "table/definition/definition.hpp"
#include "table/definition/rule.hpp"

extern "C" {
#include "catalog/pg_inherits.h"
}

namespace trickle::table {

namespace {

constexpr std::string_view watched_alias = "source with known partitions";

void find_relations(const Query *query, pg::Vector<Oid> &seen) {
    check_stack_depth();
    pg::each_node(query, [&](Node *node, int) {
        if (!IsA(node, RangeTblEntry) || castNode(RangeTblEntry, node)->rtekind != RTE_RELATION)
            return;
        Oid relation = castNode(RangeTblEntry, node)->relid;
        if (seen.contains(relation))
            return;
        LockRelationOid(seen.push_back(relation), AccessShareLock);
        if (char kind = get_rel_relkind(relation); kind == RELKIND_VIEW || (kind != '\0' && find_definition(relation)))
            find_relations(kind == RELKIND_VIEW ? view_query(relation) : stored_query(relation), seen);
    });
}

void add_to_plan(PlannedStmt *plan, Oid relation, std::string_view alias) {
    RangeTblEntry *entry = makeNode(RangeTblEntry);
    entry->relid = relation;
    entry->relkind = get_rel_relkind(relation);
    entry->rellockmode = AccessShareLock;
    entry->eref = makeAlias(alias.data(), NIL);
    if (entry->relkind == '\0')
        return;
    plan->rtable = lappend(plan->rtable, entry);
    plan->relationOids = lappend_oid(plan->relationOids, relation);
}

/// The plan knows a partition by having it among those that it depends on.
void note_partitions(PlannedStmt *plan, Oid table, std::span<const Parent> parents) {
    check_stack_depth();
    List *children = find_inheritance_children(table, NoLock);
    auto found = std::ranges::find(parents, table, &Parent::table);
    // One has come while the statement was being planned, and nothing tells which.
    if (found != parents.end() && found->partitions > 0 && found->partitions < list_length(children))
        return;
    plan->relationOids = list_concat(plan->relationOids, children);
    for (Oid child : pg::oids(children))
        if (get_rel_relkind(child) != '\0' && has_subclass(child))
            note_partitions(plan, child, parents);
}

} // namespace

void lock_sources(PlannedStmt *plan, const List *tables, std::span<const Parent> parents) {
    pg::Vector<Oid> reached;
    for (Oid table : pg::oids(tables)) {
        pg::Vector<Oid> own;
        find_relations(stored_query(table), own);
        reached.append(own);
    }
    pg::Vector<Oid> distinct = reached.copy();
    distinct.sort_distinct();
    for (Oid relation : distinct) {
        bool is_watched =
            std::ranges::count(reached, relation) + std::ranges::count(parents, relation, &Parent::table) > 1 &&
            get_rel_relkind(relation) != '\0' && has_subclass(relation);
        add_to_plan(plan, relation, is_watched ? watched_alias : "source");
        if (is_watched)
            note_partitions(plan, relation, parents);
    }
}

void require_same_partitions(const PlannedStmt *plan) {
    pg::Vector<Oid> known;
    for (const RangeTblEntry *entry : pg::each<RangeTblEntry>(plan->rtable)) {
        if (entry->rtekind != RTE_RELATION || !entry->eref || entry->eref->aliasname != watched_alias)
            continue;
        if (known.empty()) {
            known.append(pg::oids(plan->relationOids));
            known.sort_distinct();
        }
        for (Oid child : pg::oids(find_all_inheritors(entry->relid, NoLock, nullptr)))
            if (!std::ranges::binary_search(known, child) && RELKIND_HAS_STORAGE(get_rel_relkind(child)) &&
                pg::table_size(child) > 0)
                ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
                        errmsg("a source of a stream table has gained a partition after the read began"),
                        errhint("Run the statement again."));
    }
}

} // namespace trickle::table
