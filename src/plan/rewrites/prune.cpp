#include "plan/rewrites/prune.hpp"

#include "pg/trees/nodes.hpp"

namespace trickle::plan {

namespace {

/// For each range table entry, the columns that the query reads of it; 0 stands for the whole row.
Bitmapset **columns_read(Query *query) {
    auto **read = pg::make_array<Bitmapset *>(list_length(query->rtable) + 1);
    // A join lists all the columns of its two sides, which says nothing of whether they are read.
    Query visible = *query;
    visible.rtable = NIL;
    for (RangeTblEntry *entry : pg::each<RangeTblEntry>(query->rtable))
        if (entry->rtekind != RTE_JOIN && (entry->rtekind != RTE_SUBQUERY || entry->lateral))
            visible.rtable = lappend(visible.rtable, entry);

    auto note_vars = [&](const void *tree, int own_depth) {
        pg::each_node(tree, [&](Node *node, int depth) {
            auto *var = reinterpret_cast<Var *>(node);
            if (IsA(node, Var) && static_cast<int>(var->varlevelsup) == depth - own_depth && var->varattno >= 0)
                read[var->varno] = bms_add_member(read[var->varno], var->varattno);
        });
    };
    note_vars(&visible, 1);
    // A join comes after its sides, so going backwards reaches the sides of nested joins too.
    for (int index = list_length(query->rtable); index > 0; index--) {
        List *aliases = rt_fetch(index, query->rtable)->joinaliasvars;
        for (int column = 1; column <= list_length(aliases); column++)
            if (bms_is_member(column, read[index]) || bms_is_member(0, read[index]))
                note_vars(list_nth(aliases, column - 1), 0);
    }
    return read;
}

void keep_only(Query *subquery, const Bitmapset *columns) {
    if (subquery->setOperations || bms_is_member(0, columns))
        return;
    for (TargetEntry *entry : pg::each<TargetEntry>(subquery->targetList)) {
        Node *value = pg::node(entry->expr);
        bool shapes_result =
            entry->ressortgroupref || expression_returns_set(value) || contain_volatile_functions(value);
        if (!shapes_result && !bms_is_member(entry->resno, columns))
            entry->expr = pg::expr(pg::ColumnType::of(value).null());
    }
}

} // namespace

void prune_unused_outputs(Query *query) {
    check_stack_depth();
    Bitmapset **read = query->setOperations ? nullptr : columns_read(query);
    for (int index = 1; index <= list_length(query->rtable); index++) {
        RangeTblEntry *entry = rt_fetch(index, query->rtable);
        if (entry->rtekind != RTE_SUBQUERY)
            continue;
        if (read)
            keep_only(entry->subquery, read[index]);
        prune_unused_outputs(entry->subquery);
    }
}

} // namespace trickle::plan
