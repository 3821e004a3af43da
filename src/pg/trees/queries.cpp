#include "pg/trees/queries.hpp"

extern "C" {
#include "parser/parse_oper.h"
#include "utils/ruleutils.h"
}

namespace trickle::pg {

int add_from(Query *query, RangeTblEntry *entry) {
    query->rtable = lappend(query->rtable, entry);
    return list_last_entry(query);
}

RangeTblEntry *subquery_entry(Query *subquery) {
    RangeTblEntry *entry = makeNode(RangeTblEntry);
    entry->rtekind = RTE_SUBQUERY;
    entry->subquery = subquery;
    entry->eref = makeAlias("rows", NIL);
    for (int i = 1; i <= list_length(outputs_of(subquery)); i++)
        entry->eref->colnames = lappend(entry->eref->colnames, makeString(psprintf("c%d", i)));
    return entry;
}

Query *select_from(Query *subquery) {
    Query *query = make_select();
    add_from(query, subquery_entry(subquery));
    return query;
}

Node *scalar_subquery(Query *query) {
    SubLink *value = makeNode(SubLink);
    value->subLinkType = EXPR_SUBLINK;
    value->subselect = node(query);
    value->location = -1;
    return node(value);
}

Query *union_all(const Vector<Query *> &arms) {
    if (arms.size() == 1)
        return arms[0];
    Vector<ColumnType> types = types_of(outputs_of(arms[0]));
    for (const Query *arm : arms)
        widen(types, outputs_of(arm));

    Query *query = make_select();
    SetOperationStmt shape = {.type = T_SetOperationStmt, .op = SETOP_UNION, .all = true};
    for (int i = 0; i < types.size(); i++) {
        shape.colTypes = lappend_oid(shape.colTypes, types[i].type);
        shape.colTypmods = lappend_int(shape.colTypmods, types[i].typmod);
        shape.colCollations = lappend_oid(shape.colCollations, types[i].collation);
        add_output(query, types[i].var(1, i + 1));
    }
    for (Query *arm : arms) {
        query->rtable = lappend(query->rtable, subquery_entry(arm));
        RangeTblRef *reference = makeNode(RangeTblRef);
        reference->rtindex = list_length(query->rtable);
        shape.larg = query->setOperations;
        shape.rarg = node(reference);
        query->setOperations = shape.larg ? node(make<SetOperationStmt>(shape)) : shape.rarg;
    }
    return query;
}

SortGroupClause *clause_for(const SortGroupClause *clause, Index reference) {
    SortGroupClause *other = copy(clause);
    other->tleSortGroupRef = reference;
    return other;
}

SortGroupClause *default_clause(Oid type) {
    SortGroupClause *clause = makeNode(SortGroupClause);
    get_sort_group_operators(type, false, false, false, &clause->sortop, &clause->eqop, nullptr, &clause->hashable);
    return OidIsValid(clause->eqop) ? clause : nullptr;
}

const char *query_text(const Query *query) {
    Query *shown = copy(query);
    // The server names a column's table only if there are several entries. In these clauses a bare name would stand for
    // an output that has it too, which 15 and early releases of 16 overlook.
    if (shown->sortClause != NIL || shown->hasDistinctOn) {
        RangeTblEntry *unused = makeNode(RangeTblEntry);
        unused->rtekind = RTE_RESULT;
        unused->eref = makeAlias("*RESULT*", NIL);
        shown->rtable = lappend(shown->rtable, unused);
    }
    return pg_get_querydef(shown, false);
}

} // namespace trickle::pg
