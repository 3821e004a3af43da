#include "plan/clauses/grouping.hpp"

#include "plan/stages/block.hpp"
#include "plan/clauses/aggregates.hpp"
#include "plan/stages/tree.hpp"

extern "C" {
#include "parser/parse_agg.h"
}

namespace trickle::plan {

namespace {

/// Gives every Var of this level one spelling, in subqueries too, so that equal expressions compare equal.
Node *plain(Query *query, Node *expression) {
    return pg::rewrite_deep(expression, [&](Node *node, int depth) -> Node * {
        const auto *var = reinterpret_cast<Var *>(node);
        if (!IsA(node, Var) || static_cast<int>(var->varlevelsup) != depth)
            return nullptr;
        List *aliases = var->varattno > 0 && var->varno <= list_length(query->rtable)
                            ? rt_fetch(var->varno, query->rtable)->joinaliasvars
                            : NIL;
        return aliases ? moved_up(plain(query, pg::nth(aliases, var->varattno - 1)), depth) : moved(var, 0, 0);
    });
}

/// The things that a query's expressions read of each group.
struct GroupColumns {
    List *keys = NIL;
    /// Aggregates, GROUPING() calls, and columns that depend on the keys.
    List *values = NIL;
    int entry;

    Node *refer(Node *node, int depth);
};

Node *GroupColumns::refer(Node *node, int depth) {
    Index level = IsA(node, Var)            ? castNode(Var, node)->varlevelsup
                  : aggregate_in(node)      ? aggregate_in(node)->agglevelsup
                  : IsA(node, GroupingFunc) ? castNode(GroupingFunc, node)->agglevelsup
                                            : -1;
    bool is_ours = static_cast<int>(level) == depth;
    if (is_ours && depth > 0) {
        node = pg::copy(node);
        IncrementVarSublevelsUp(node, -depth, 0);
    }
    int index = 0;
    while (index < list_length(keys) && !((is_ours || depth == 0) && equal(node, pg::nth(keys, index))))
        index++;
    if (index == list_length(keys) && !is_ours)
        return nullptr;
    if (index == list_length(keys))
        index += pg::intern(values, node);
    return moved_up(pg::ColumnType::of(node).var(entry, index + 1), depth);
}

Node *grouping_value(const GroupingFunc *call, List *set) {
    int32 bits = 0;
    for (int i = 0; i < list_length(call->refs); i++)
        bits = bits << 1 | !list_member_int(set, list_nth_int(call->refs, i));
    return pg::node(makeConst(INT4OID, -1, InvalidOid, sizeof bits, Int32GetDatum(bits), false, true));
}

/// The direct arguments of an ordered-set aggregate read the group, in which the keys of other sets are null.
Node *without_keys(Node *value, List *absent_keys) {
    if (!IsA(value, Aggref))
        return value;
    auto *aggregate = pg::make<Aggref>(*castNode(Aggref, value));
    aggregate->aggdirectargs = pg::rewrite(aggregate->aggdirectargs, [&](Node *node) {
        return !IsA(node, Const) && list_member(absent_keys, node) ? pg::ColumnType::of(node).null() : nullptr;
    });
    return pg::node(aggregate);
}

/// The groups of one grouping set, which lists sort-group references: all the query's keys, then the values.
Block group_set(const Frame &frame, List *keys, List *values, List *set) {
    std::span<SortGroupClause *> clauses = pg::each<SortGroupClause>(frame.query->groupClause);
    auto is_in_set = [&](int key) { return list_member_int(set, static_cast<int>(clauses[key]->tleSortGroupRef)); };
    List *outputs = NIL, *computed = NIL, *absent_keys = NIL;
    pg::Vector<SortGroupClause *> own_clauses;
    for (int key = 0; key < list_length(keys); key++)
        if (is_in_set(key)) {
            outputs = lappend(outputs, list_nth(keys, key));
            own_clauses.push_back(clauses[key]);
        } else {
            absent_keys = lappend(absent_keys, list_nth(keys, key));
        }
    for (Node *value : pg::each<Node>(values))
        if (!IsA(value, GroupingFunc))
            computed =
                lappend(computed, over_columns(frame, with_ends_as_places(without_keys(value, absent_keys)), outputs));

    Block block = group_rows(frame, select(frame.scopes, outputs), own_clauses, computed);
    List *grouped = std::exchange(block.outputs, NIL);
    int next = 0;
    for (int key = 0; key < list_length(keys); key++)
        block.outputs = lappend(block.outputs, is_in_set(key) ? pg::nth(grouped, next++)
                                                              : pg::ColumnType::of(pg::nth(keys, key)).null());
    for (Node *value : pg::each<Node>(values))
        block.outputs =
            lappend(block.outputs, IsA(value, GroupingFunc) ? grouping_value(castNode(GroupingFunc, value), set)
                                                            : pg::nth(grouped, next++));
    return block;
}

/// Before 18 the server merges two changes of type or collation in a row, and so loses sight of a key that is the
/// inner one. What it then shows in the other grouping sets depends on its plan.
bool hides_key(Node *expression, List *keys) {
    auto relabelled = [](Node *node) {
        return IsA(node, CollateExpr)   ? pg::node(castNode(CollateExpr, node)->arg)
               : IsA(node, RelabelType) ? pg::node(castNode(RelabelType, node)->arg)
                                        : nullptr;
    };
    return pg::any_node(expression, [&](Node *node, int) {
        Node *inner = relabelled(node);
        return inner && relabelled(inner) && list_member(keys, inner);
    });
}

/// No table can hold an anonymous row, so its fields are carried instead.
Node *whole_row_by_fields(const Frame &frame, const Var *var, List *&vars) {
    List *names = NIL, *fields = NIL;
    pg::expand_entry(rt_fetch(var->varno, frame.query->rtable), var->varno, 0, &names, &fields);
    RowExpr *row = makeNode(RowExpr);
    row->row_typeid = RECORDOID;
    row->location = -1;
    for (int i = 0; i < list_length(fields); i++)
        if (Node *field = pg::nth(fields, i); field && strVal(list_nth(names, i))[0] != '\0') {
            row->args = lappend(row->args, over_columns(frame, field, vars));
            row->colnames = lappend(row->colnames, list_nth(names, i));
        }
    int is_present = pg::intern(vars, pg::null_test(moved(var, 0, 0), IS_NOT_NULL));
    return pg::when(pg::ColumnType{BOOLOID}.var(1, is_present + 1), pg::node(row));
}

} // namespace

Node *over_columns(const Frame &frame, Node *expression, List *&vars) {
    return pg::rewrite(expression, [&](Node *node) -> Node * {
        const auto *var = reinterpret_cast<Var *>(node);
        if (!IsA(node, Var))
            return nullptr;
        if (var->varattno == 0 && var->vartype == RECORDOID && var->varlevelsup == 0)
            return whole_row_by_fields(frame, var, vars);
        return pg::ColumnType::of(node).var(1, pg::intern(vars, moved(var, 0, 0)) + 1);
    });
}

List *plan_grouping(Frame &frame, List *targets, List *expressions) {
    Query *query = frame.query;
    GroupColumns columns{.entry = frame.new_entry()};
    List *all_keys = NIL;
    for (SortGroupClause *clause : pg::each<SortGroupClause>(query->groupClause)) {
        columns.keys =
            lappend(columns.keys,
                    plain(query, pg::nth(targets, get_sortgroupclause_tle(clause, query->targetList)->resno - 1)));
        all_keys = lappend_int(all_keys, static_cast<int>(clause->tleSortGroupRef));
    }

    if (query->groupingSets && hides_key(plain(query, pg::node(expressions)), columns.keys))
        frame.give_up("a COLLATE or a cast directly on a key of grouping sets that has one itself");

    // A constant stands for a key only where it is output as that key. The same goes for what folds to one.
    auto is_constant = [&](Node *node) {
        return IsA(node, Const) || (query->groupingSets && list_member(columns.keys, node) &&
                                    IsA(eval_const_expressions(nullptr, node), Const));
    };
    Node *rewritten = pg::rewrite_deep(plain(query, pg::node(expressions)), [&](Node *node, int depth) {
        return IsA(node, List) || is_constant(node) ? nullptr : columns.refer(node, depth);
    });
    for (int key = 0; SortGroupClause * clause : pg::each<SortGroupClause>(query->groupClause)) {
        int target = get_sortgroupclause_tle(clause, query->targetList)->resno - 1;
        lfirst(list_nth_cell(castNode(List, rewritten), target)) =
            pg::ColumnType::of(pg::nth(columns.keys, key)).var(columns.entry, key + 1);
        key++;
    }

    List *keys = plan_set_returning(frame, castNode(List, lift(frame, pg::node(columns.keys)))), *values = NIL;
    for (Node *value : pg::each<Node>(columns.values))
        values = lappend(values, IsA(value, GroupingFunc) ? value : lift(frame, value));
    Linear groups;
    for (List *set :
         pg::each<List>(query->groupingSets ? expand_grouping_sets(query->groupingSets, query->groupDistinct, -1)
                                            : list_make1(all_keys)))
        groups.push_back(group_set(frame, keys, values, set));
    frame.restart_with(groups, columns.entry);
    return castNode(List, rewritten);
}

} // namespace trickle::plan
