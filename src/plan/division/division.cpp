#include "plan/division/division.hpp"

#include "plan/dependencies/purity.hpp"
#include "plan/division/forms.hpp"
#include "plan/rewrites/settle.hpp"
#include "plan/stages/block.hpp"
#include "pg/trees/queries.hpp"

extern "C" {
#include "optimizer/prep.h"
#include "parser/parse_agg.h"
#include "parser/parse_coerce.h"
}

namespace trickle::plan {

namespace {

/// Whether the expression has no column but within those parts.
bool follows_from(Node *expression, const List *parts) {
    return !contain_var_clause(
        pg::rewrite(expression, [&](Node *node) { return list_member(parts, node) ? pg::bool_const(true) : nullptr; }));
}

List *expressions_for(Query *query, List *clauses) {
    return castNode(List,
                    pg::expand_group_references(query, pg::node(get_sortgrouplist_exprs(clauses, query->targetList))));
}

List *keys_of_all_sets(Query *query) {
    List *clauses = query->groupClause;
    for (List *set : pg::each<List>(expand_grouping_sets(query->groupingSets, false, -1)))
        for (SortGroupClause *clause : pg::each<SortGroupClause>(std::exchange(clauses, NIL)))
            if (list_member_int(set, static_cast<int>(clause->tleSortGroupRef)))
                clauses = lappend(clauses, clause);
    return expressions_for(query, clauses);
}

constexpr const char *cuts_through_equals =
    "its key tells apart values that the query takes for equal, as it does 1.0 and 1.00";

/// The clauses by which the query puts rows together.
List *groupings_of(Query *query) {
    List *groupings = list_make2(query->groupClause, query->distinctClause);
    for (WindowClause *window : pg::each<WindowClause>(query->windowClause))
        groupings = lappend(groupings, window->partitionClause);
    return groupings;
}

const char *obstacle_to_set_operation(Query *query, Node *key) {
    bool compares_rows = pg::any_node(query->setOperations, [](Node *node, int) {
        return IsA(node, SetOperationStmt) && castNode(SetOperationStmt, node)->groupClauses != NIL;
    });
    return compares_rows && tells_forms_apart(key, pull_var_clause(key, 0)) ? cuts_through_equals : nullptr;
}

const char *obstacle_to(Query *query, Node *key) {
    if (query->setOperations)
        return obstacle_to_set_operation(query, key);
    if (contain_aggs_of_level(key, 0) || contain_windowfuncs(key))
        return "its column is the result of an aggregate or a window function";
    if (expression_returns_set(key))
        return "its column comes from a set-returning function in a select list";
    if (const char *call = mutable_call_in(with_calls_settled(key)))
        return psprintf("its column rests on %s, which can change", call);
    if (query->groupingSets ? keys_of_all_sets(query) == NIL || !follows_from(key, keys_of_all_sets(query))
                            : (query->hasAggs || query->havingQual) && !query->groupClause)
        return "a total in the query takes in all values of its column";
    for (WindowClause *window : pg::each<WindowClause>(query->windowClause))
        if (!follows_from(key, expressions_for(query, window->partitionClause)))
            return "a window in the query is not partitioned by its column";
    if (query->hasDistinctOn && !follows_from(key, expressions_for(query, query->distinctClause)))
        return "a DISTINCT ON in the query lacks its column";
    for (List *clauses : pg::each<List>(groupings_of(query)))
        if (tells_forms_apart(key, expressions_for(query, clauses)))
            return cuts_through_equals;
    return nullptr;
}

/// Over the tables and subqueries themselves, with no trace of the joins between them.
Node *without_joins(Query *query, Node *expression) {
    return pg::rewrite(expression, [&](Node *node) -> Node * {
        const auto *var = reinterpret_cast<Var *>(node);
        if (!IsA(node, Var) || var->varlevelsup > 0)
            return nullptr;
        RangeTblEntry *entry = rt_fetch(var->varno, query->rtable);
        return entry->rtekind == RTE_JOIN && var->varattno > 0
                   ? without_joins(query, pg::nth(entry->joinaliasvars, var->varattno - 1))
                   : moved(var, 0, 0);
    });
}

/// Whether it has columns, and only plain ones of this part of a FROM clause.
bool is_within(Node *expression, Node *part) {
    Bitmapset *entries = nullptr;
    pg::each_node(part, [&](Node *node, int depth) {
        if (depth == 0 && IsA(node, RangeTblRef))
            entries = bms_add_member(entries, castNode(RangeTblRef, node)->rtindex);
    });
    return contain_var_clause(expression) && !pg::any_node(expression, [&](Node *node, int) {
               const auto *var = reinterpret_cast<Var *>(node);
               return IsA(node, SubLink) || (IsA(node, Var) && (var->varlevelsup > 0 || var->varattno <= 0 ||
                                                                !bms_is_member(var->varno, entries)));
           });
}

Node *replaced(Node *expression, Node *part, Node *by) {
    return pg::rewrite(expression, [&](Node *node) { return equal(node, part) ? by : nullptr; });
}

/// The pairs of values that the conditions make the same, each both ways round.
pg::Vector<std::array<Node *, 2>> equated_in(Query *query, Node *conditions) {
    pg::Vector<std::array<Node *, 2>> pairs;
    for (Node *condition : pg::each<Node>(conditions ? add_conditions(NIL, without_joins(query, conditions)) : NIL)) {
        const auto *test = reinterpret_cast<OpExpr *>(condition);
        if (!IsA(condition, OpExpr) || list_length(test->args) != 2)
            continue;
        Node *left = pg::nth(test->args, 0), *right = pg::nth(test->args, 1);
        if (exprType(left) == exprType(right) && contain_var_clause(left) && contain_var_clause(right) &&
            pg::own_strategy(test->opno, exprType(left)) == BTEqualStrategyNumber && !mutable_call_in(condition) &&
            (!OidIsValid(test->inputcollid) || get_collation_isdeterministic(test->inputcollid)))
            pairs.append(std::array{std::array{left, right}, std::array{right, left}});
    }
    return pairs;
}

Node *floor_in(Node *key) {
    const auto *call = reinterpret_cast<FuncExpr *>(key);
    std::string_view name = IsA(key, FuncExpr) && call->funcid < FirstGenbkiObjectId ? get_func_name(call->funcid) : "";
    if (name != "date_trunc" && name != "date_bin")
        return nullptr;
    FuncExpr *floor = pg::copy(call);
    lsecond(floor->args) = pg::bool_const(true);
    if (contain_var_clause(pg::node(floor)) || checkExprHasSubLink(pg::node(floor)))
        return nullptr;
    lsecond(floor->args) = pg::ColumnType{call->funcresulttype}.var(1, 1);
    return pg::node(floor);
}

int references_to(const CommonTableExpr *cte, const void *tree, int own_depth) {
    int count = 0;
    pg::each_node(tree, [&](Node *node, int depth) {
        const auto *entry = reinterpret_cast<RangeTblEntry *>(node);
        count += IsA(node, RangeTblEntry) && entry->rtekind == RTE_CTE &&
                 std::cmp_equal(entry->ctelevelsup + own_depth, depth) && strcmp(entry->ctename, cte->ctename) == 0;
    });
    return count;
}

void drop_unused_ctes(Query *query) {
    for (int i = list_length(query->cteList) - 1; i >= 0; i--) {
        auto *cte = list_nth_node(CommonTableExpr, query->cteList, i);
        cte->cterefcount = references_to(cte, query, 1) - references_to(cte, cte->ctequery, 0);
        if (cte->cterefcount == 0)
            query->cteList = list_delete_nth_cell(query->cteList, i);
    }
}

class Divider {
  public:
    /// With `changes` false, it only looks for an obstacle.
    Divider(Division &division, Scale scale, const Range &range, bool changes)
        : division_(division), scale_(scale), range_(range), changes_(changes) {}

    /// `is_own` says that the result's key is this one, and not just equal to it.
    void divide_query(Query *query, Node *key, bool is_own);

    /// For each place where the result's keys are made: its floor_in().
    List *floors = NIL;

  private:
    struct Key {
        Node *value;
        bool is_own;
    };
    using Keys = pg::Vector<Key>;

    void divide_set_operation(Query *query, Node *key, bool is_own);
    /// Conditions on the part go to `conditions`, if there is such a place.
    void divide_from(Node *part, Keys keys, Node **conditions);
    void divide_join(JoinExpr *join, const Keys &keys, Node **conditions);
    void divide_entry(RangeTblEntry *entry, Key key, Node **conditions);
    void divide_subquery(RangeTblEntry *entry, Key key);
    Keys with_equals(const Keys &keys, Node *conditions) const;
    /// A copy that can stand in the place of the reference. Null if it has to be evaluated as it is.
    Query *body_of_cte(const RangeTblEntry *reference) const;

    void add(Node **conditions, List *added) const {
        if (changes_)
            *conditions = pg::all_of(list_concat_unique(*conditions ? add_conditions(NIL, *conditions) : NIL, added));
    }

    Division &division_;
    Scale scale_;
    const Range &range_;
    bool changes_;
    /// The queries that it is in, the innermost last.
    pg::Vector<Query *> levels_;
};

void Divider::divide_set_operation(Query *query, Node *key, bool is_own) {
    for (RangeTblEntry *arm : pg::each<RangeTblEntry>(query->rtable)) {
        if (arm->rtekind != RTE_SUBQUERY)
            continue;
        List *outputs = pg::outputs_of(arm->subquery);
        auto as_common_type = [&](Node *node) -> Node * {
            if (!IsA(node, Var))
                return nullptr;
            int number = castNode(Var, node)->varattno;
            Node *own = pg::ColumnType::of(pg::nth(outputs, number - 1)).var(1, number);
            return coerce_to_common_type(nullptr, own, exprType(node), "UNION");
        };
        divide_query(arm->subquery, pg::rewrite(key, as_common_type), is_own);
    }
}

void Divider::divide_query(Query *query, Node *key, bool is_own) {
    check_stack_depth();
    Node *value = pg::expand_group_references(query, pg::copy(substitute(key, pg::outputs_of(query))));
    if (query->limitCount || query->limitOffset)
        division_.obstacle = "a LIMIT or an OFFSET in the query counts rows of all values of its column";
    else if (!division_.obstacle)
        division_.obstacle = obstacle_to(query, value);
    if (division_.obstacle)
        return;

    levels_.push_back(query);
    int floors_before = list_length(floors);
    if (query->setOperations) {
        divide_set_operation(query, key, is_own);
    } else {
        divide_from(pg::node(query->jointree), {{without_joins(query, value), is_own}}, nullptr);
        add(&query->jointree->quals, list_make1(scale_.condition(value, range_)));
        if (is_own && (floor_in(value) || list_length(floors) == floors_before))
            floors = lappend(list_truncate(floors, floors_before), floor_in(value));
    }
    levels_.truncate(levels_.size() - 1);
    if (changes_)
        drop_unused_ctes(query);
}

Divider::Keys Divider::with_equals(const Keys &keys, Node *conditions) const {
    constexpr int max_keys = 64;
    Keys all = keys.copy();
    pg::Vector<std::array<Node *, 2>> pairs = equated_in(levels_.back(), changes_ ? conditions : nullptr);
    for (int i = 0; i < all.size() && all.size() < max_keys; i++)
        for (auto [one, other] : pairs)
            if (Node *value = replaced(all[i].value, one, other);
                std::ranges::none_of(all, [&](Key known) { return equal(known.value, value); }) &&
                !tells_forms_apart(all[i].value, list_make1(one)))
                all.push_back({value, false});
    return all;
}

void Divider::divide_from(Node *part, Keys keys, Node **conditions) {
    check_stack_depth();
    keys = keys.copy();
    keys.keep_if([&](Key key) { return is_within(key.value, part); });
    if (keys.empty())
        return;
    if (IsA(part, RangeTblRef)) {
        divide_entry(rt_fetch(castNode(RangeTblRef, part)->rtindex, levels_.back()->rtable), keys[0], conditions);
    } else if (IsA(part, JoinExpr)) {
        divide_join(castNode(JoinExpr, part), keys, conditions);
    } else {
        auto *from = castNode(FromExpr, part);
        keys = with_equals(keys, from->quals);
        for (Node *item : pg::each<Node>(from->fromlist))
            divide_from(item, keys, &from->quals);
    }
}

/// A key of the side that an outer join pads says nothing about the padded rows.
void Divider::divide_join(JoinExpr *join, const Keys &keys, Node **conditions) {
    if (join->jointype == JOIN_INNER) {
        Keys all = with_equals(keys, join->quals);
        for (Node *side : {join->larg, join->rarg})
            divide_from(side, all, conditions ? conditions : &join->quals);
    } else if (join->jointype == JOIN_FULL) {
        Keys of_sides;
        for (auto [one, other] : equated_in(levels_.back(), join->quals))
            for (Key key : keys)
                for (Node *side : {one, other})
                    if (Node *value = replaced(key.value, pg::coalesce(one, other), side);
                        !equal(value, key.value) && follows_from(value, list_make1(side)) &&
                        !tells_forms_apart(value, list_make1(side)))
                        of_sides.push_back({value, key.is_own});
        for (Node *side : {join->larg, join->rarg})
            divide_from(side, of_sides, nullptr);
    } else {
        auto [kept, padded] =
            join->jointype == JOIN_LEFT ? std::pair(join->larg, join->rarg) : std::pair(join->rarg, join->larg);
        Keys of_kept = keys.copy();
        of_kept.keep_if([&, side = kept](Key key) { return is_within(key.value, side); });
        divide_from(kept, of_kept, conditions);
        divide_from(padded, with_equals(of_kept, join->quals), &join->quals);
    }
}

Query *Divider::body_of_cte(const RangeTblEntry *reference) const {
    for (CommonTableExpr *cte :
         pg::each<CommonTableExpr>(levels_[levels_.size() - 1 - static_cast<int>(reference->ctelevelsup)]->cteList))
        if (strcmp(cte->ctename, reference->ctename) == 0 && !cte->cterecursive && !volatile_call_in(cte->ctequery)) {
            Node *body = pg::copy(cte->ctequery);
            IncrementVarSublevelsUp(body, static_cast<int>(reference->ctelevelsup), 1);
            return castNode(Query, body);
        }
    return nullptr;
}

void Divider::divide_subquery(RangeTblEntry *entry, Key key) {
    Query *query = entry->rtekind == RTE_CTE ? body_of_cte(entry) : entry->subquery;
    if (query == nullptr)
        return;
    // The key's functions must not see the rows that a barrier hides.
    bool is_closed = !changes_ || entry->security_barrier;
    if (is_closed || !key.is_own) {
        Division trial;
        Divider tester(trial, scale_, range_, false);
        tester.levels_ = levels_.copy();
        tester.divide_query(query, key.value, key.is_own);
        floors = list_concat(floors, tester.floors);
        if (key.is_own && !division_.obstacle)
            division_.obstacle = trial.obstacle;
        if (is_closed || trial.obstacle)
            return;
    }
    entry->rtekind = RTE_SUBQUERY;
    entry->subquery = query;
    entry->ctename = nullptr;
    entry->ctelevelsup = 0;
    entry->coltypes = entry->coltypmods = entry->colcollations = NIL;
    divide_query(query, key.value, key.is_own);
}

void Divider::divide_entry(RangeTblEntry *entry, Key key, Node **conditions) {
    if (entry->rtekind == RTE_SUBQUERY || entry->rtekind == RTE_CTE) {
        divide_subquery(entry, key);
    } else if (entry->rtekind == RTE_RELATION && conditions && changes_) {
        add(conditions, scale_.conditions(key.value, range_));
        // Its captured changes include the rows that a policy hides.
        if (entry->securityQuals == NIL)
            division_.uses.push_back({entry, pg::rewrite(key.value, [](Node *node) {
                                          const auto *var = reinterpret_cast<Var *>(node);
                                          return IsA(node, Var) ? moved(var, 1 - var->varno, 0) : nullptr;
                                      })});
    }
}

} // namespace

Node *Division::key_of(Oid table) const {
    Node *key = nullptr;
    auto differs = [&](Node *node, int) {
        const auto *entry = reinterpret_cast<RangeTblEntry *>(node);
        if (!IsA(node, RangeTblEntry) || entry->rtekind != RTE_RELATION || entry->relid != table)
            return false;
        const Use *use = std::ranges::find(uses, entry, &Use::entry);
        return use == uses.end() || (std::exchange(key, key ? key : use->key) && !equal(key, use->key));
    };
    return pg::any_node(query, differs) ? nullptr : key;
}

Query *filter_whole(const Query *query, Node *key, const Range &range) {
    auto with_all_columns = [](Query *from) {
        Query *rows = pg::select_from(from);
        for (Node *column : pg::each<Node>(vars_for(pg::types_of(pg::outputs_of(from)).span())))
            pg::add_output(rows, column);
        return rows;
    };
    Query *fence = with_all_columns(pg::copy(query));
    fence->limitOffset = pg::int8_const(0);
    Query *rows = with_all_columns(fence);
    rows->jointree->quals = Scale(pg::ColumnType::of(key)).condition(key, range);
    return rows;
}

Division divide(const Query *query, Node *key, const Range &range) {
    Division division = {pg::copy(query)};
    Divider divider(division, Scale(pg::ColumnType::of(key)), range, true);
    divider.divide_query(division.query, key, true);
    auto is_first = [&](Node *floor) { return equal(floor, linitial(divider.floors)); };
    if (divider.floors != NIL && std::ranges::all_of(pg::each<Node>(divider.floors), is_first))
        division.floor = pg::nth(divider.floors, 0);
    return division;
}

} // namespace trickle::plan
