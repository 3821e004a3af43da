// Building query trees.
#pragma once

#include "pg/trees/expressions.hpp"

namespace trickle::pg {

/// A SELECT with nothing in it yet.
inline Query *make_select() {
    Query *query = makeNode(Query);
    query->commandType = CMD_SELECT;
    query->canSetTag = true;
    query->jointree = makeFromExpr(NIL, nullptr);
    return query;
}

inline TargetEntry *add_output(Query *query, Node *expression) {
    auto number = static_cast<AttrNumber>(list_length(query->targetList) + 1);
    TargetEntry *entry = makeTargetEntry(expr(expression), number, psprintf("c%d", number), false);
    query->targetList = lappend(query->targetList, entry);
    return entry;
}

/// Adds a table that is locked, and whose privileges are checked, already.
inline RangeTblEntry *add_table_entry(Query *query, Oid table, LOCKMODE lock) {
    RangeTblEntry *entry = makeNode(RangeTblEntry);
    entry->rtekind = RTE_RELATION;
    entry->relid = table;
    entry->relkind = get_rel_relkind(table);
    entry->rellockmode = lock;
    entry->eref = makeAlias(get_rel_name(table), NIL);
    require_no_permission(query, entry);
    query->rtable = lappend(query->rtable, entry);
    return entry;
}

/// Adds the query's latest range table entry to its FROM list, and returns its index.
inline int list_last_entry(Query *query) {
    RangeTblRef *reference = makeNode(RangeTblRef);
    reference->rtindex = list_length(query->rtable);
    query->jointree->fromlist = lappend(query->jointree->fromlist, reference);
    return reference->rtindex;
}

/// The expressions that a query returns.
inline List *outputs_of(const Query *query) {
    List *outputs = NIL;
    for (TargetEntry *entry : each<TargetEntry>(query->targetList))
        if (!entry->resjunk)
            outputs = lappend(outputs, entry->expr);
    return outputs;
}

/// Adds a range table entry, lists it in FROM, and returns its index.
int add_from(Query *query, RangeTblEntry *entry);
RangeTblEntry *subquery_entry(Query *subquery);
/// SELECT with no outputs yet, FROM the subquery.
Query *select_from(Query *subquery);
/// The query as an expression.
Node *scalar_subquery(Query *query);

Query *union_all(const Vector<Query *> &arms);

/// SQL that means the analyzed query.
const char *query_text(const Query *query);

/// A copy of a sort or group clause for another output.
SortGroupClause *clause_for(const SortGroupClause *clause, Index reference);
/// The type's own equality and order. Null if it has no equality.
SortGroupClause *default_clause(Oid type);

} // namespace trickle::pg
