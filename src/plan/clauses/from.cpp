// The FROM clause.
//
// The far side of an outer join is planned like a LATERAL subquery that has the ON condition as its WHERE. If at
// most one of its rows can match, it is a lookup. Otherwise the join is the inner join, plus a row of nulls
// where there is no match.
#include "plan/stages/block.hpp"
#include "plan/stages/calls.hpp"
#include "plan/clauses/correlation.hpp"
#include "plan/dependencies/relations.hpp"

namespace trickle::plan {

namespace {

/// Each outer join can double the scopes, so past this many they are stored.
constexpr int max_scopes_to_double = 4;
/// The terms of a longer chain take the server too long to plan.
constexpr int max_chained_lookups = 4;
/// A LATERAL subquery gets a copy of an expression for each use of it, which in a chain of them is exponential.
constexpr int max_lateral_expression_size = 10'000;

/// An entry's columns, followed by the whole row that they make.
List *with_whole_row(RangeTblEntry *entry, int index, List *columns) {
    List *names = NIL, *unused = NIL;
    pg::expand_entry(entry, index, 0, &names, &unused);
    Oid type = entry->rtekind == RTE_RELATION || entry->rtekind == RTE_FUNCTION || entry->rtekind == RTE_SUBQUERY
                   ? makeWholeRowVar(entry, index, 0, true)->vartype
                   : RECORDOID;
    if (!type_is_rowtype(type))
        return lappend(list_copy(columns), linitial(columns));
    RowExpr *row = makeNode(RowExpr);
    row->row_typeid = type;
    row->row_format = COERCE_IMPLICIT_CAST;
    row->location = -1;
    for (int i = 0; i < std::min(list_length(names), list_length(columns)); i++)
        if (type != RECORDOID || strVal(list_nth(names, i))[0] != '\0') {
            row->args = lappend(row->args, list_nth(columns, i));
            row->colnames = type == RECORDOID ? lappend(row->colnames, list_nth(names, i)) : NIL;
        }
    return lappend(list_copy(columns), row);
}

void bind_entry(Scope &scope, RangeTblEntry *entry, int index, List *columns) {
    List *present = NIL;
    for (Node *value : pg::each<Node>(columns))
        present = lappend(present, value ? value : pg::ColumnType{INT4OID}.null());
    scope.bind({{index, list_length(present) + 1}}, with_whole_row(entry, index, present));
}

/// Not from the entry, whose list of columns is as old as the view that holds it. Null for a dropped one.
List *table_columns(Oid table, int varno) {
    Relation relation = relation_open(table, AccessShareLock);
    List *columns = NIL;
    for (AttrNumber number = 1; number <= RelationGetNumberOfAttributes(relation); number++) {
        Form_pg_attribute column = TupleDescAttr(RelationGetDescr(relation), number - 1);
        Node *value = pg::virtual_column_expression(relation, number);
        if (value)
            ChangeVarNodes(value, 1, varno, 0);
        columns =
            lappend(columns, value || column->attisdropped ? value : pg::ColumnType::of(column).var(varno, number));
    }
    relation_close(relation, NoLock);
    return columns;
}

void join_rows(Frame &frame, int index, const Linear &rows) {
    List *columns = frame.join(rows);
    for (Scope &scope : frame.scopes)
        bind_entry(scope, rt_fetch(index, frame.query->rtable), index,
                   castNode(List, scope.translate(pg::node(columns))));
}

/// Merging a security barrier would let the outer query's functions see the rows that it hides.
void join_subquery(Frame &frame, int index, Query *subquery, bool is_barrier) {
    Linear rows = plan_subquery(frame, subquery);
    join_rows(frame, index, is_barrier ? store(Frame{frame.planner, &frame, subquery}, rows) : rows);
}

Linear all_columns(const Scopes &scopes) {
    Linear rows;
    for (const Scope &scope : scopes)
        rows.push_back(scope.select_all());
    return rows;
}

/// Replaces the scopes by a stage of these, their rows, if there can be one.
void store_scopes(Frame &frame, const Linear &rows) {
    if (can_be_stored(rows))
        frame.scopes = {Scope(frame.is_side, store(frame, rows)[0], frame.scopes[0].bindings())};
}

void join_entry(Frame &frame, int index) {
    RangeTblEntry *entry = rt_fetch(index, frame.query->rtable);
    const char *alias = entry->eref->aliasname;
    switch (entry->rtekind) {
    case RTE_RELATION:
        frame.give_up(capture_obstacle(entry));
        if (entry->securityQuals) {
            join_subquery(frame, index, visible_rows(frame.query, index), true);
            return;
        }
        for (Scope &scope : frame.scopes) {
            int varno = scope.add_input({.kind = Input::Kind::Table,
                                         .table = entry->relid,
                                         .with_children = reads_children(entry),
                                         .alias = alias});
            bind_entry(scope, entry, index, table_columns(entry->relid, varno));
        }
        return;
    case RTE_FUNCTION:
    case RTE_VALUES:
    case RTE_TABLEFUNC: {
        Input function = convert_input({.kind = Input::Kind::Function, .function = entry, .alias = alias},
                                       [&](Node *expression) { return lift(frame, expression); });
        for (Scope &scope : frame.scopes) {
            List *columns = NIL;
            int varno =
                scope.add_input(convert_input(function, [&](Node *expression) { return scope.translate(expression); }));
            pg::expand_entry(entry, varno, 0, nullptr, &columns);
            bind_entry(scope, entry, index, columns);
        }
        return;
    }
    case RTE_SUBQUERY:
        if (Linear rows = entry->lateral ? all_columns(frame.scopes) : Linear();
            largest_output(rows) > max_lateral_expression_size)
            store_scopes(frame, rows);
        join_subquery(frame, index, entry->subquery, entry->security_barrier);
        return;
    case RTE_CTE:
        join_rows(frame, index, plan_cte(frame, entry));
        return;
    default:
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("a stream table cannot read \"%s\"", alias));
    }
}

/// How many lookups go by the result of another.
int chained_lookups(const Block &block) {
    auto reads_other_lookup = [&](const Input &input) {
        return pg::any_node(input.match, [&](Node *node, int) {
            const auto *var = reinterpret_cast<Var *>(node);
            return IsA(node, Var) && var->varlevelsup == 0 && block.input_of(var).is_lookup &&
                   &block.input_of(var) != &input;
        });
    };
    return static_cast<int>(std::ranges::count_if(block.inputs.span(), reads_other_lookup));
}

void store_scopes_if_large(Frame &frame) {
    Linear rows = all_columns(frame.scopes);
    if (rows.size() > max_scopes_to_double || chained_lookups(rows[0]) >= max_chained_lookups)
        store_scopes(frame, rows);
}

/// A FULL join reads each side three times and looks it up by its columns, so a side that is a join is stored.
void store_side(const Frame &frame, Node *item) {
    if (!IsA(item, JoinExpr))
        return;
    Frame side{frame.planner, &frame, frame.query, true};
    join_from_item(side, item);
    if (Linear rows = all_columns(side.scopes); frame.planner.obstacle == nullptr && can_be_stored(rows))
        frame.planner.planned.push_back({item, store(side, rows), side.scopes[0].bindings()});
}

/// Joins the item as the nullable side of an outer join; with `unmatched_only`, keeps just the rows that it pads.
void join_optional(Frame &frame, Node *item, Node *condition, bool unmatched_only) {
    store_scopes_if_large(frame);
    Frame side{frame.planner, &frame, frame.query, true};
    join_from_item(side, item);
    add_where(side, condition);
    Scope::Bindings bindings = side.scopes[0].bindings();
    Linear matches = all_columns(side.scopes);

    if (std::optional<Block> lookup = unmatched_only ? std::nullopt : at_most_one(matches)) {
        frame.join({*lookup}, bindings);
        return;
    }
    Block padding = exists(side, matches);
    padding.conditions = list_make1(negation(pg::nth(padding.outputs, 0)));
    padding.outputs = NIL;
    for (pg::ColumnType type : types_of(matches))
        padding.outputs = lappend(padding.outputs, type.null());
    if (unmatched_only)
        matches = {};
    matches.push_back(padding);
    frame.join(matches, bindings);
}

void join_pair(Frame &frame, const JoinExpr *join) {
    if (join->jointype == JOIN_INNER) {
        join_from_item(frame, join->larg);
        join_from_item(frame, join->rarg);
        add_where(frame, join->quals);
        return;
    }
    for (Node *side : {join->larg, join->rarg})
        if (join->jointype == JOIN_FULL)
            store_side(frame, side);
    Frame mirror = frame;
    mirror.scopes = copy_scopes(frame.scopes);
    bool is_right = join->jointype == JOIN_RIGHT;
    join_from_item(frame, is_right ? join->rarg : join->larg);
    join_optional(frame, is_right ? join->larg : join->rarg, join->quals, false);
    if (join->jointype != JOIN_FULL)
        return;
    join_from_item(mirror, join->rarg);
    join_optional(mirror, join->larg, join->quals, true);
    frame.scopes.append(mirror.scopes);
}

} // namespace

void join_from_item(Frame &frame, Node *item) {
    check_stack_depth();
    if (const Planner::Planned *stored = frame.planner.find(item)) {
        frame.join(stored->rows, stored->bindings);
    } else if (IsA(item, RangeTblRef)) {
        join_entry(frame, castNode(RangeTblRef, item)->rtindex);
        frame.check_width();
    } else if (IsA(item, FromExpr)) {
        for (Node *member : pg::each<Node>(castNode(FromExpr, item)->fromlist))
            join_from_item(frame, member);
        add_where(frame, castNode(FromExpr, item)->quals);
    } else {
        const auto *join = castNode(JoinExpr, item);
        join_pair(frame, join);
        RangeTblEntry *entry = rt_fetch(join->rtindex, frame.query->rtable);
        for (Scope &scope : frame.scopes)
            bind_entry(scope, entry, join->rtindex, castNode(List, scope.translate(pg::node(entry->joinaliasvars))));
    }
}

} // namespace trickle::plan
