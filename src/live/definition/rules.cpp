#include "live/definition/rules.hpp"

#include "pg/trees/nodes.hpp"
#include "live/definition/one_row.hpp"
#include "plan/dependencies/relations.hpp"

namespace trickle::live {

namespace {

[[noreturn]] void refuse_query(const char *reason, const char *hint) {
    ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("a live query %s", reason), errhint("%s", hint));
    pg_unreachable();
}

void refuse_unbounded() {
    refuse_query("needs a bounded LIMIT", psprintf("End it with LIMIT and a number up to %d.", max_rows));
}

void check_key(const Definition &definition) {
    for (int i = 0; i < definition.key.size(); i++) {
        const TargetEntry *column = column_named(definition.query, definition.key[i]);
        if (std::count(definition.key.begin(), definition.key.begin() + i, std::string_view(column->resname)) > 0)
            refuse_query(psprintf("cannot have column \"%s\" in its key twice", column->resname), "Name it once.");
    }
}

void check_limit(const Definition &definition) {
    Node *limit = definition.query->limitCount;
    if (limit == nullptr)
        return;
    if (definition.query->limitOption == LIMIT_OPTION_WITH_TIES)
        refuse_unbounded();
    // The parser casts a number to bigint. Any other function would be the owner's to run, and not the caller's.
    while (IsA(limit, FuncExpr) && castNode(FuncExpr, limit)->funcformat != COERCE_EXPLICIT_CALL &&
           castNode(FuncExpr, limit)->funcid < FirstGenbkiObjectId)
        limit = pg::nth(castNode(FuncExpr, limit)->args, 0);
    if (IsA(limit, Const))
        limit_of(definition, definition.query);
    else if (!IsA(limit, Param) || definition.max_limit == 0)
        refuse_query("needs a bounded LIMIT", "Give a number, or a parameter and the option \"max_limit\".");
}

} // namespace

pg::Vector<TargetEntry *> columns_of(const Query *query) {
    pg::Vector<TargetEntry *> columns;
    for (TargetEntry *entry : pg::each<TargetEntry>(query->targetList))
        if (!entry->resjunk)
            columns.push_back(entry);
    return columns;
}

TargetEntry *column_named(const Query *query, const char *name) {
    for (TargetEntry *column : columns_of(query))
        if (strcmp(column->resname, name) == 0)
            return column;
    ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN), errmsg("key column \"%s\" is not a column of the query", name),
            errhint("Name the columns as the select list does. Letter case matters."));
    pg_unreachable();
}

void check_shape(const Definition &definition) {
    const Query *query = definition.query;
    if (query->hasModifyingCTE ||
        pg::any_node(query, [](Node *node, int) { return IsA(node, Query) && castNode(Query, node)->rowMarks; }))
        refuse_query("cannot change or lock rows", "Remove INSERT, UPDATE, DELETE, MERGE, FOR UPDATE and FOR SHARE.");
    for (const TargetEntry *column : columns_of(query))
        if (column_named(query, column->resname) != column)
            ereport(ERROR, errcode(ERRCODE_DUPLICATE_COLUMN),
                    errmsg("the query has two columns named \"%s\"", column->resname), errhint("Rename one with AS."));
    check_key(definition);
    check_limit(definition);
}

void check_order(const Definition &definition) {
    const char *const *unordered = std::ranges::find_if(definition.key, [&](const char *name) {
        return !get_sortgroupref_clause_noerr(column_named(definition.query, name)->ressortgroupref,
                                              definition.query->sortClause);
    });
    if ((!definition.key.empty() && unordered == definition.key.end() && definition.query->limitCount) ||
        gives_one_row(plan::expand_views(definition.query)))
        return;
    if (definition.key.empty())
        refuse_query("needs a key, unless it gives at most one row", "Name the columns that tell its rows apart.");
    if (unordered != definition.key.end())
        refuse_query(psprintf("must be ordered by its whole key, and column \"%s\" is not in its ORDER BY", *unordered),
                     "Add the key's columns at the end, so that no two rows tie.");
    refuse_unbounded();
}

int64 limit_of(const Definition &definition, const Query *bound) {
    if (bound->limitCount == nullptr)
        return 1;
    const auto *limit = castNode(Const, evaluate_expr(pg::expr(bound->limitCount), INT8OID, -1, InvalidOid));
    int64 most = definition.max_limit > 0 ? definition.max_limit : max_rows;
    int64 count = limit->constisnull ? -1 : DatumGetInt64(limit->constvalue);
    if (count < 0 || count > most)
        ereport(ERROR,
                errcode(equal(bound->limitCount, definition.query->limitCount) ? ERRCODE_FEATURE_NOT_SUPPORTED
                                                                               : ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("live query \"%s\" needs a bounded LIMIT, of at most " INT64_FORMAT, definition.name, most),
                errhint("Ask for fewer rows."));
    return count;
}

} // namespace trickle::live
