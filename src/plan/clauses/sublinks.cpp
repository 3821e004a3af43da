// Subqueries and clocks in expressions. Each becomes a block of exactly one row, which is joined to the query.
#include "plan/stages/block.hpp"
#include "plan/stages/calls.hpp"
#include "plan/clauses/correlation.hpp"
#include "plan/stages/fold.hpp"
#include "plan/stages/native.hpp"
#include "plan/dependencies/purity.hpp"
#include "plan/dependencies/relations.hpp"

namespace trickle::plan {

namespace {

/// The sublink's test as an expression of the subquery's outputs, in which the query's own Vars are enclosing ones.
Node *test_of(Frame &frame, const SubLink *sublink) {
    return pg::rewrite(moved_up(lift(frame, sublink->testexpr), 1), [](Node *node) -> Node * {
        bool is_output = IsA(node, Param) && castNode(Param, node)->paramkind == PARAM_SUBLINK;
        return is_output ? pg::ColumnType::of(node).var(1, castNode(Param, node)->paramid) : nullptr;
    });
}

/// The operands of a test that is null exactly when one of them is, or that ANDs or ORs such tests; else none.
std::optional<std::array<List *, 2>> strict_operands(Node *test) {
    std::array<List *, 2> outer_and_inner = {};
    for (Node *part :
         pg::each<Node>(is_andclause(test) || is_orclause(test) ? castNode(BoolExpr, test)->args : list_make1(test))) {
        const auto *comparison = reinterpret_cast<OpExpr *>(part);
        if (!is_opclause(part) || !pg::is_comparison(comparison->opno) || !op_strict(comparison->opno))
            return std::nullopt;
        for (int side : {0, 1})
            outer_and_inner[side] =
                lappend(outer_and_inner[side], pg::null_test(pg::nth(comparison->args, side), IS_NULL));
    }
    return outer_and_inner;
}

class Lifter {
  public:
    Lifter(Frame &frame, const SubLink *sublink)
        : frame_(frame), sublink_(sublink), inner_{frame.planner, &frame, castNode(Query, sublink->subselect)} {}

    /// With `null_is_false`, the caller cannot tell those two apart.
    Node *lift(bool null_is_false);

  private:
    Node *any_exist(const Linear &rows) { return pg::nth(frame_.join({exists(inner_, rows)}), 0); }
    Node *any_is_null(const Linear &rows, Node *test);
    Node *any(Node *test, bool null_is_false);
    Block single_row(const Linear &rows) const;
    Query *as_aggregate() const;
    Node *lift_whole();
    Linear plan_lazy(Query *query) const;

    Frame &frame_;
    const SubLink *sublink_;
    Frame inner_;
};

/// Whether the test is null for some row. Asking just that would need a domain, and compare it with every row.
Node *Lifter::any_is_null(const Linear &rows, Node *test) {
    Node *is_null = pg::null_test(test, IS_NULL);
    std::optional<std::array<List *, 2>> operands = strict_operands(test);
    if (!operands)
        return any_exist(filter(rows, is_null));
    List *cases = NIL;
    for (List *null_tests : *operands) {
        Linear with_null = filter(rows, pg::any_of(null_tests));
        cases = lappend(cases, any_exist(list_length(null_tests) > 1 ? filter(with_null, is_null) : with_null));
    }
    return pg::any_of(cases);
}

Node *Lifter::any(Node *test, bool null_is_false) {
    Linear rows = plan_lazy(inner_.query);
    Node *is_true = any_exist(filter(rows, test));
    if (null_is_false)
        return is_true;
    return pg::any_of(list_make2(is_true, pg::all_of(list_make2(any_is_null(rows, test), makeBoolConst(false, true)))));
}

Block Lifter::single_row(const Linear &given) const {
    if (std::optional<Block> block = at_most_one(given))
        return *block;
    Linear rows = given;
    Correlation correlation = decorrelate(inner_, rows);
    if (correlation.is_needed())
        correlation.ensure_key(rows);
    pg::Vector<pg::ColumnType> types = types_of(rows);
    pg::Vector<Measure> measures = {Measure::count(pg::bool_const(true))};
    for (int i = correlation.keys.size(); i < types.size(); i++)
        measures.push_back(Measure::sample(column(types, i)));
    const Stage *stage = fold_stage(inner_, rows, correlation.keys, measures);
    Block block = correlation.is_needed() ? correlation.look_up(stage) : scan_of(stage);

    // Several rows are an error only where the value is used.
    List *columns = std::exchange(block.outputs, NIL);
    Node *is_single = call_private("is_single_row", {INT8OID}, BOOLOID, list_make1(linitial(columns)));
    for (int i = 1; i < measures.size(); i++)
        block.outputs = lappend(block.outputs, pg::when(is_single, pg::nth(columns, i)));
    return block;
}

/// ARRAY(subquery) as SELECT array_agg(value) FROM subquery.
Query *Lifter::as_aggregate() const {
    Query *subquery = pg::copy(inner_.query);
    IncrementVarSublevelsUp(pg::node(subquery), 1, 1);
    pg::ColumnType type = pg::ColumnType::of(pg::nth(pg::outputs_of(subquery), 0));
    Aggref *call = call_aggregate(type_is_array(type.type) ? F_ARRAY_AGG_ANYARRAY : F_ARRAY_AGG_ANYNONARRAY,
                                  get_promoted_array_type(type.type), list_make1(type.var(1, 1)));
    call->aggcollid = call->inputcollid = type.collation;
    Datum empty = PointerGetDatum(construct_empty_array(get_element_type(call->aggtype)));

    Query *query = pg::select_from(subquery);
    query->hasAggs = true;
    pg::add_output(query, pg::coalesce(pg::node(call), pg::node(makeConst(call->aggtype, -1, type.collation, -1, empty,
                                                                          false, false))));
    return query;
}

Node *Lifter::lift_whole() {
    SubLink *own = pg::make<SubLink>(*sublink_);
    own->testexpr = plan::lift(frame_, own->testexpr);
    Query *query = pg::make_select();
    query->hasSubLinks = true;
    pg::add_output(query, pg::node(pg::copy(own)));
    IncrementVarSublevelsUp(pg::node(query->targetList), 1, 0);
    return pg::nth(frame_.join({call_of(query)}), 0);
}

/// For a sublink that the server stops reading at its answer, which may be all that ends a recursion.
Linear Lifter::plan_lazy(Query *query) const {
    Linear rows = plan_subquery(frame_, query);
    auto reads_only_itself = [](const Stage *stage) {
        return stage->kind == Stage::Kind::Fixpoint && !stage->fixpoint.step.empty() &&
               stage->fixpoint.step[0].inputs.size() == 1 && list_length(stage->fixpoint.step[0].conditions) == 1;
    };
    if (std::ranges::any_of(stages_behind(rows), reads_only_itself))
        frame_.give_up("a subquery over a recursion that has no condition to end it");
    return rows;
}

Node *Lifter::lift(bool null_is_false) {
    if (is_pure_function(inner_.query))
        return lift_whole();
    switch (sublink_->subLinkType) {
    case EXISTS_SUBLINK: {
        // Neither its select list nor a LIMIT of at least one row can change whether it has rows.
        Query *query = pg::make<Query>(*inner_.query);
        if (!query->setOperations && !query->hasTargetSRFs && !query->groupClause && !query->distinctClause &&
            !query->limitOffset) {
            query->targetList = query->sortClause = query->windowClause = NIL;
            query->hasWindowFuncs = false;
            const auto *count = reinterpret_cast<Const *>(
                eval_const_expressions(nullptr, checkExprHasSubLink(query->limitCount) ? nullptr : query->limitCount));
            if (count && IsA(count, Const) && DatumGetInt64(count->constvalue) > 0)
                query->limitCount = nullptr;
        }
        return any_exist(plan_lazy(query));
    }
    case ANY_SUBLINK:
        return any(test_of(frame_, sublink_), null_is_false);
    case ALL_SUBLINK:
        return negation(any(negate_clause(test_of(frame_, sublink_)), false));
    case ROWCOMPARE_SUBLINK: {
        Node *test = test_of(frame_, sublink_);
        return pg::nth(frame_.join(project({single_row(plan_subquery(frame_, inner_.query))}, list_make1(test))), 0);
    }
    default:
        Query *query = sublink_->subLinkType == ARRAY_SUBLINK ? as_aggregate() : inner_.query;
        return pg::nth(frame_.join({single_row(plan_subquery(frame_, query))}), 0);
    }
}

/// Whether the expression is a function of the time and nothing else. The larger it is, the less often it changes.
bool is_clock(Node *expression) {
    auto is_call = [](const Node *node) {
        return IsA(node, FuncExpr) || IsA(node, OpExpr) || IsA(node, SQLValueFunction);
    };
    bool reads_time = false;
    bool is_plain = is_call(expression) && !pg::any_node(expression, [&](Node *node, int) {
                        reads_time |= reads_clock(node);
                        return !is_call(node) && !IsA(node, Const) && !IsA(node, List) && !IsA(node, RelabelType);
                    });
    return is_plain && reads_time && !expression_returns_set(expression) &&
           get_typtype(exprType(expression)) != TYPTYPE_PSEUDO;
}

Node *lift_clock(Frame &frame, Node *expression) {
    frame.give_up(mutable_call_besides_clock_in(expression));
    int index = pg::intern(frame.planner.clock_expressions, expression);
    if (index == frame.planner.clocks.size()) {
        Query *query = pg::make_select();
        pg::add_output(query, expression);
        frame.planner.clocks.push_back(recompute_stage(query, "the time"))->kind = Stage::Kind::Clock;
    }
    return pg::nth(frame.join({scan_of(frame.planner.clocks[index])}), 0);
}

Node *lift_condition(Frame &frame, Node *condition) {
    check_stack_depth();
    if (IsA(condition, SubLink))
        return Lifter(frame, castNode(SubLink, condition)).lift(true);
    if (!is_andclause(condition) && !is_orclause(condition))
        return lift(frame, condition);
    List *terms = NIL;
    for (Node *term : pg::each<Node>(castNode(BoolExpr, condition)->args))
        terms = lappend(terms, lift_condition(frame, term));
    return is_andclause(condition) ? pg::all_of(terms) : pg::any_of(terms);
}

} // namespace

Node *lift(Frame &frame, Node *expression) {
    Node *lifted = pg::rewrite(expression, [&](Node *node) -> Node * {
        if (IsA(node, Var) && castNode(Var, node)->varattno < 0)
            frame.give_up("a system column");
        return IsA(node, SubLink) ? Lifter(frame, castNode(SubLink, node)).lift(false)
               : is_clock(node)   ? lift_clock(frame, node)
                                  : nullptr;
    });
    frame.give_up(mutable_call_in(lifted));
    return lifted;
}

void add_where(Frame &frame, Node *condition) {
    // Plain conditions first, which makes the domains of the subqueries smaller.
    for (bool with_subqueries : {false, true})
        for (Node *term : pg::each<Node>(add_conditions(NIL, condition)))
            if (checkExprHasSubLink(term) == with_subqueries) {
                Node *lifted = lift_condition(frame, term);
                for (Scope &scope : frame.scopes)
                    scope.add_condition(lifted);
            }
}

} // namespace trickle::plan
