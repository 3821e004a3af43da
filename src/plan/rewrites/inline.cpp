#include "plan/rewrites/inline.hpp"

#include "pg/fence.hpp"
#include "pg/session/settings.hpp"
#include "pg/values/values.hpp"
#include "plan/dependencies/purity.hpp"
#include "plan/dependencies/relations.hpp"
#include "plan/dependencies/settings.hpp"
#include "plan/stages/block.hpp"
#include "plan/stages/native.hpp"

extern "C" {
#include "executor/functions.h"
#include "parser/analyze.h"
#include "parser/parse_coerce.h"
}

namespace trickle::plan {

namespace {

/// An argument is copied to each of its uses, which in nested calls is exponential. Past this, calls stay calls.
constexpr int max_added_nodes = 50'000;

/// The one SELECT that the function consists of, with its views expanded. Null if it is anything else.
Query *analyze_body(HeapTuple function, FuncExpr *call) {
    bool is_text;
    Datum stored = SysCacheGetAttr(PROCOID, function, Anum_pg_proc_prosqlbody, &is_text);
    Node *body = nullptr;
    if (is_text) {
        char *source = TextDatumGetCString(SysCacheGetAttr(PROCOID, function, Anum_pg_proc_prosrc, &is_text));
        List *statements = pg_parse_query(source);
        if (list_length(statements) == 1 && IsA(linitial_node(RawStmt, statements)->stmt, SelectStmt))
            body = pg::node(parse_analyze_withcb(
                linitial_node(RawStmt, statements), source,
                [](ParseState *state, void *info) {
                    sql_fn_parser_setup(state, static_cast<SQLFunctionParseInfoPtr>(info));
                },
                prepare_sql_fn_parse_info(function, pg::node(call), call->inputcollid), nullptr));
    } else {
        body = static_cast<Node *>(stringToNode(TextDatumGetCString(stored)));
    }
    while (body && IsA(body, List))
        body = list_length(castNode(List, body)) == 1 ? pg::nth(castNode(List, body), 0) : nullptr;
    auto writes = [](Node *node, int) {
        const auto *query = reinterpret_cast<Query *>(node);
        return IsA(node, Query) && (query->commandType != CMD_SELECT || query->rowMarks);
    };
    return body && !pg::any_node(body, writes) ? expand_views(castNode(Query, body)) : nullptr;
}

/// Calling the function takes no more than reading its tables, and must go on working.
bool may_follow_tables(const Query *body) {
    return !pg::any_node(body, [](Node *node, int) {
        const auto *entry = reinterpret_cast<RangeTblEntry *>(node);
        return IsA(node, RangeTblEntry) && entry->rtekind == RTE_RELATION && entry->relkind != RELKIND_VIEW &&
               (capture_obstacle(entry) || !may_capture(entry->relid));
    });
}

/// Casts the outputs as the function's result would be. Null if they do not fit.
Query *returning(Query *body, const pg::Vector<pg::ColumnType> &types) {
    if (list_length(pg::outputs_of(body)) != types.size())
        return nullptr;
    List *columns = vars_for(pg::types_of(pg::outputs_of(body)).span()), *outputs = NIL;
    for (int i = 0; i < types.size(); i++) {
        Node *value = coerce_to_target_type(nullptr, pg::nth(columns, i), exprType(pg::nth(columns, i)), types[i].type,
                                            types[i].typmod, COERCION_ASSIGNMENT, COERCE_IMPLICIT_CAST, -1);
        if (value == nullptr || exprType(value) != types[i].type)
            return nullptr;
        outputs = lappend(outputs, pg::with_collation(value, types[i].collation));
    }
    if (equal(outputs, columns))
        return body;
    Query *query = pg::select_from(body);
    for (Node *output : pg::each<Node>(outputs))
        pg::add_output(query, output);
    return query;
}

bool is_one_expression(const Query *body) {
    return body->rtable == NIL && !body->jointree->quals && !body->cteList && !body->hasAggs && !body->hasWindowFuncs &&
           !body->hasTargetSRFs && !body->groupClause && !body->groupingSets && !body->havingQual &&
           !body->limitCount && !body->limitOffset;
}

/// A query for the body's first row.
Query *first_row(Query *body) {
    if (body->limitCount) {
        pg::ColumnType type = pg::ColumnType::of(pg::nth(pg::outputs_of(body), 0));
        pg::add_output(body = pg::select_from(body), type.var(1, 1));
    }
    body->limitCount = pg::int8_const(1);
    body->limitOption = LIMIT_OPTION_COUNT;
    return body;
}

/// Such a key is null in some sets, where a subquery would evaluate it anew from its columns.
bool has_expression_in_grouping_sets(Query *query) {
    List *keys = query->groupingSets ? get_sortgrouplist_exprs(query->groupClause, query->targetList) : NIL;
    keys = castNode(List, pg::expand_group_references(query, pg::node(keys)));
    return std::ranges::any_of(pg::each<Var>(keys), [&](const Var *key) {
        return !IsA(key, Var) || (key->varlevelsup == 0 && rt_fetch(key->varno, query->rtable)->rtekind == RTE_JOIN);
    });
}

class Inliner {
  public:
    explicit Inliner(std::span<const char *const> settings) : settings_(settings) {}

    Node *rewrite(Node *tree);

  private:
    struct Body {
        Query *query;
        List *arguments;
        /// Unless they all hold, a strict function is not called.
        List *conditions;
    };
    std::optional<Body> body_of(const FuncExpr *call);
    /// Puts in the arguments, and inlines what it calls in turn. Null past the limit.
    Node *bind(Node *tree, const FuncExpr *call, List *arguments);
    Node *value_of(const FuncExpr *call);
    void inline_entry(Query *query, int index);
    Query *rewrite_query(Query *query);

    std::span<const char *const> settings_;
    pg::Vector<Oid> entered_;
    int added_nodes_ = 0;
    /// Whether the columns of the query at hand have to stay out of subqueries.
    bool keeps_columns_ = false;
};

std::optional<Inliner::Body> Inliner::body_of(const FuncExpr *given) {
    HeapTuple function = SearchSysCacheCopy1(PROCOID, given->funcid);
    const auto &form = pg::form_of<FormData_pg_proc>(function);
    auto cannot_move = [](Node *node, int) { return IsA(node, CaseTestExpr) || IsA(node, Param); };
    if (form.prolang != SQLlanguageId || form.prosecdef || !heap_attisnull(function, Anum_pg_proc_proconfig, nullptr) ||
        // One that is rightly IMMUTABLE stays a call, for an index may be on it.
        !has_mutable_call(given) || entered_.contains(given->funcid) || added_nodes_ > max_added_nodes ||
        !pg::may_execute(given->funcid, GetUserId()) || volatile_call_in(given->args) ||
        expression_returns_set(pg::node(given->args)) || pg::any_node(given->args, cannot_move))
        return std::nullopt;

    // If the body no longer makes sense, the call is left to say so.
    FuncExpr *call = pg::copy(given);
    Query *query = nullptr;
    if (pg::attempt_on_data([&] {
            call->args = expand_function_arguments(call->args, false, call->funcresulttype, function);
            query = analyze_body(function, call);
        }) ||
        query == nullptr || !may_follow_tables(query))
        return std::nullopt;
    if (std::ranges::all_of(custom_settings_in(query),
                            [&](const char *name) { return pg::setting_in(settings_, name) != nullptr; }))
        query = with_custom_settings(query, settings_);

    List *conditions = NIL;
    for (Node *argument : pg::each<Node>(form.proisstrict ? call->args : NIL))
        conditions = lappend(conditions, pg::null_test(pg::copy(argument), IS_NOT_NULL));
    return Body{query, call->args, conditions};
}

Node *Inliner::bind(Node *tree, const FuncExpr *call, List *arguments) {
    check_stack_depth();
    pg::each_node(tree, [&](Node *node, int) {
        bool is_argument = IsA(node, Param) && castNode(Param, node)->paramkind == PARAM_EXTERN;
        pg::each_node(is_argument ? pg::nth(arguments, castNode(Param, node)->paramid - 1) : nullptr,
                      [&](Node *, int) { added_nodes_++; });
        added_nodes_++;
    });
    if (added_nodes_ > max_added_nodes)
        return nullptr;
    entered_.push_back(call->funcid);
    Node *bound = rewrite(with_arguments(tree, arguments));
    entered_.truncate(entered_.size() - 1);
    return bound;
}

Node *Inliner::value_of(const FuncExpr *call) {
    pg::ColumnType type = {call->funcresulttype, -1, call->funccollid};
    std::optional<Body> body =
        call->funcretset || get_typtype(type.type) == TYPTYPE_PSEUDO ? std::nullopt : body_of(call);
    Query *query =
        body ? returning(is_one_expression(body->query) ? body->query : first_row(body->query), {type}) : nullptr;
    if (!body || query == nullptr)
        return nullptr;

    Node *value;
    if (is_one_expression(body->query)) {
        List *outputs = pg::outputs_of(body->query);
        value = query == body->query ? pg::nth(outputs, 0) : substitute(pg::nth(pg::outputs_of(query), 0), outputs);
    } else {
        value = pg::scalar_subquery(query);
    }
    auto belongs_here = [&](Node *node, int) {
        return IsA(node, WindowFunc) || IsA(node, GroupingFunc) || (keeps_columns_ && IsA(node, Var));
    };
    if (checkExprHasSubLink(value) && pg::any_node(body->arguments, belongs_here))
        return nullptr;
    value = bind(value, call, body->arguments);
    return value && body->conditions ? pg::when(pg::all_of(body->conditions), value) : value;
}

/// Turns a function in FROM into a subquery.
void Inliner::inline_entry(Query *query, int index) {
    RangeTblEntry *entry = rt_fetch(index, query->rtable);
    if (entry->rtekind != RTE_FUNCTION || entry->funcordinality || list_length(entry->functions) != 1)
        return;
    Node *function = linitial_node(RangeTblFunction, entry->functions)->funcexpr;
    auto is_whole_row = [&](Node *node, int depth) {
        const auto *var = reinterpret_cast<Var *>(node);
        return IsA(node, Var) && var->varno == index && var->varattno == 0 &&
               std::cmp_equal(var->varlevelsup + 1, depth);
    };
    const auto *call = reinterpret_cast<FuncExpr *>(function);
    std::optional<Body> body =
        IsA(function, FuncExpr) && !pg::any_node(query, is_whole_row) ? body_of(call) : std::nullopt;
    // Without SETOF it returns one row, whatever its body does.
    if (!body || (!call->funcretset && (body->conditions || !is_one_expression(body->query))))
        return;

    List *columns = NIL;
    pg::expand_entry(entry, index, 0, nullptr, &columns);
    Query *rows = list_length(columns) == list_length(entry->eref->colnames)
                      ? returning(body->query, pg::types_of(columns))
                      : nullptr;
    if (rows && body->conditions) {
        rows = pg::select_from(rows);
        for (Node *column : pg::each<Node>(vars_for(pg::types_of(columns).span())))
            pg::add_output(rows, column);
        rows->jointree->quals = pg::all_of(body->conditions);
        IncrementVarSublevelsUp(rows->jointree->quals, 1, 0);
    }
    if (Node *bound = rows ? bind(pg::node(rows), call, body->arguments) : nullptr) {
        entry->rtekind = RTE_SUBQUERY;
        entry->subquery = castNode(Query, bound);
        entry->functions = NIL;
    }
}

Query *Inliner::rewrite_query(Query *original) {
    bool outer_keeps_columns = std::exchange(keeps_columns_, has_expression_in_grouping_sets(original));
    Query *query =
        pg::rewrite_deep(original, [&](Node *node, int depth) { return depth == 0 ? nullptr : rewrite(node); });
    keeps_columns_ = outer_keeps_columns;
    for (int index = 1; index <= list_length(query->rtable); index++)
        inline_entry(query, index);
    query->hasSubLinks = pg::any_node(query, [](Node *node, int depth) { return depth == 1 && IsA(node, SubLink); });
    return query;
}

Node *Inliner::rewrite(Node *tree) {
    auto with_arguments_done = [&](Node *node) {
        auto *call = pg::make<FuncExpr>(*castNode(FuncExpr, node));
        call->args = castNode(List, rewrite(pg::node(call->args)));
        return call;
    };
    return pg::rewrite(tree, [&](Node *node) -> Node * {
        if (IsA(node, Query))
            return pg::node(rewrite_query(castNode(Query, node)));
        if (IsA(node, RangeTblFunction) && IsA(castNode(RangeTblFunction, node)->funcexpr, FuncExpr)) {
            auto *item = pg::make<RangeTblFunction>(*castNode(RangeTblFunction, node));
            item->funcexpr = pg::node(with_arguments_done(item->funcexpr));
            return pg::node(item);
        }
        if (!IsA(node, FuncExpr))
            return nullptr;
        FuncExpr *call = with_arguments_done(node);
        Node *value = value_of(call);
        return value ? value : pg::node(call);
    });
}

} // namespace

int returned_argument(FuncExpr *call) {
    HeapTuple function = SearchSysCacheCopy1(PROCOID, call->funcid);
    Query *body = nullptr;
    if (pg::form_of<FormData_pg_proc>(function).prolang == SQLlanguageId)
        pg::attempt_on_data([&] { body = analyze_body(function, call); });
    Node *value = body && is_one_expression(body) && body->targetList ? pg::nth(pg::outputs_of(body), 0) : nullptr;
    return value && IsA(value, Param) ? castNode(Param, value)->paramid : 0;
}

Query *with_functions_inlined(const Query *query, std::span<const char *const> settings) {
    return castNode(Query, Inliner(settings).rewrite(pg::node(const_cast<Query *>(query))));
}

} // namespace trickle::plan
