#include "table/fresh/locks.hpp"

#include "table/definition/definition.hpp"
#include "table/definition/rule.hpp"

namespace trickle::table {

namespace {

void lock_relations(PlannedStmt *plan, const Query *query, pg::Vector<Oid> &seen) {
    check_stack_depth();
    pg::each_node(query, [&](Node *node, int) {
        if (!IsA(node, RangeTblEntry) || castNode(RangeTblEntry, node)->rtekind != RTE_RELATION)
            return;
        Oid relation = castNode(RangeTblEntry, node)->relid;
        if (seen.contains(relation))
            return;
        LockRelationOid(seen.push_back(relation), AccessShareLock);
        RangeTblEntry *entry = makeNode(RangeTblEntry);
        entry->relid = relation;
        entry->relkind = get_rel_relkind(relation);
        entry->rellockmode = AccessShareLock;
        entry->eref = makeAlias("source", NIL);
        if (entry->relkind == '\0')
            return;
        plan->rtable = lappend(plan->rtable, entry);
        plan->relationOids = lappend_oid(plan->relationOids, relation);
        if (entry->relkind == RELKIND_VIEW || find_definition(relation))
            lock_relations(plan, entry->relkind == RELKIND_VIEW ? view_query(relation) : stored_query(relation), seen);
    });
}

} // namespace

void lock_sources(PlannedStmt *plan, const List *tables) {
    pg::Vector<Oid> seen;
    for (Oid table : pg::oids(tables))
        lock_relations(plan, stored_query(table), seen);
}

} // namespace trickle::table
