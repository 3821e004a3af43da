// Turns a query tree into stages.
//
// Subqueries are merged into their parents, and joins are distributed over UNION ALL, so that each block is
// one flat join whose changed input can look up the others by index. Where a query level has no incremental
// form, the nearest level that refers to nothing outside itself becomes a recompute stage.
#include "plan/flatten.hpp"

#include "plan/block.hpp"
#include "plan/fold.hpp"
#include "plan/purity.hpp"
#include "plan/relations.hpp"
#include "plan/scope.hpp"

extern "C" {
#include "parser/parse_coerce.h"
}

namespace trickle::plan {

namespace {

/// Past these, a subquery's rows are stored, because merging it would multiply the work of planning.
constexpr int max_merged_blocks = 32;
constexpr int max_merged_inputs = 24;

bool is_self_contained(Query *query) {
    return !pg::any_node(query, [](Node *node, int depth) {
        if (IsA(node, Var))
            return static_cast<int>(castNode(Var, node)->varlevelsup) >= depth;
        const auto *entry = reinterpret_cast<RangeTblEntry *>(node);
        return IsA(node, RangeTblEntry) && entry->rtekind == RTE_CTE && static_cast<int>(entry->ctelevelsup) >= depth;
    });
}

const char *clause_obstacle(const Query *query) {
    return query->hasRecursive                       ? "WITH RECURSIVE"
           : query->limitCount || query->limitOffset ? "LIMIT or OFFSET"
           : query->hasDistinctOn                    ? "DISTINCT ON"
           : query->groupingSets                     ? "GROUPING SETS, ROLLUP or CUBE"
           : query->hasTargetSRFs                    ? "a set-returning function in the select list"
                                                     : nullptr;
}

const char *expression_obstacle(const void *tree) {
    const char *found = nullptr;
    pg::any_node(tree, [&](Node *node, int) {
        found = IsA(node, SubLink)                                    ? "a subquery in an expression"
                : IsA(node, WindowFunc)                               ? "a window function"
                : IsA(node, GroupingFunc)                             ? "GROUPING()"
                : IsA(node, Var) && castNode(Var, node)->varattno < 0 ? "a system column"
                                                                      : nullptr;
        return found != nullptr;
    });
    return found ? found : mutable_call_in(tree);
}

Node *coerce(Node *value, pg::ColumnType wanted) {
    if (exprType(value) != wanted.type)
        value = coerce_to_common_type(nullptr, value, wanted.type, "UNION");
    if (exprCollation(value) == wanted.collation)
        return value;
    return pg::node(
        makeRelabelType(pg::expr(value), wanted.type, exprTypmod(value), wanted.collation, COERCE_IMPLICIT_CAST));
}

class Flattener {
  public:
    /// Empty if this level has no incremental form.
    std::optional<Linear> flatten(Query *query);
    const char *obstacle() const { return obstacle_; }

  private:
    using Scopes = pg::Vector<Scope>;
    struct PlannedCte {
        const CommonTableExpr *cte;
        Linear rows;
    };

    std::nullopt_t give_up(const char *obstacle) {
        obstacle_ = obstacle;
        return std::nullopt;
    }
    bool check(const void *expressions) { return (obstacle_ = expression_obstacle(expressions)) == nullptr; }

    std::optional<Linear> select(Query *query);
    std::optional<Linear> group(Query *query, const Scopes &scopes, List *outputs);
    std::optional<Linear> distinct(const Linear &rows, List *clauses);
    std::optional<Linear> set_operation(Query *query, Node *node);
    std::optional<Linear> subquery(Query *query);
    std::optional<Linear> cte(const RangeTblEntry *entry);
    std::optional<Linear> stored(const Linear &rows, const Query *query);
    bool join(Query *query, Node *item, Scopes &scopes);
    bool join_entry(Query *query, int index, Scopes &scopes);

    /// The queries being flattened, outermost first.
    pg::Vector<Query *> levels_;
    pg::Vector<PlannedCte> ctes_;
    const char *obstacle_ = nullptr;
};

std::optional<Linear> Flattener::flatten(Query *query) {
    check_stack_depth();
    if (const char *clause = clause_obstacle(query))
        return give_up(clause);
    levels_.push_back(query);
    std::optional<Linear> rows = query->setOperations ? set_operation(query, query->setOperations) : select(query);
    levels_.truncate(levels_.size() - 1);
    return rows;
}

std::optional<Linear> Flattener::select(Query *query) {
    List *outputs = castNode(List, pg::expand_group_references(query, pg::node(pg::outputs_of(query))));
    Scopes scopes{Scope(query)};
    if (!check(outputs) || !join(query, pg::node(query->jointree), scopes))
        return std::nullopt;

    std::optional<Linear> rows = Linear();
    if (query->hasAggs || query->groupClause || query->havingQual)
        rows = group(query, scopes, outputs);
    else
        for (const Scope &scope : scopes)
            rows->push_back(scope.select(outputs));
    if (!rows || !query->distinctClause)
        return rows;

    List *clauses = NIL;
    for (TargetEntry *entry : pg::each<TargetEntry>(query->targetList))
        clauses = lappend(clauses, get_sortgroupref_clause(entry->ressortgroupref, query->distinctClause));
    return distinct(*rows, clauses);
}

std::optional<Linear> Flattener::group(Query *query, const Scopes &scopes, List *outputs) {
    auto plain = [&](Node *expression) {
        return expand_join_aliases(query, pg::expand_group_references(query, expression));
    };
    FoldBuilder builder;
    for (SortGroupClause *clause : pg::each<SortGroupClause>(query->groupClause))
        builder.add_key(plain(get_sortgroupclause_expr(clause, query->targetList)), clause);
    Node *having = plain(query->havingQual);
    if (!check(having) || !check(builder.arguments()))
        return std::nullopt;

    outputs = castNode(List, builder.translate(plain(pg::node(outputs))));
    having = builder.translate(having);
    if (builder.obstacle())
        return give_up(builder.obstacle());
    Linear input;
    for (const Scope &scope : scopes)
        input.push_back(scope.select(builder.arguments()));
    if (is_correlated(input))
        return give_up("an aggregate in a LATERAL subquery");

    Block block = scan_of(builder.finish(input));
    block.conditions = add_conditions(NIL, having);
    block.outputs = outputs;
    return Linear{block};
}

std::optional<Linear> Flattener::distinct(const Linear &rows, List *clauses) {
    if (is_correlated(rows))
        return give_up("DISTINCT in a LATERAL subquery");
    const Stage *stage = distinct_stage(rows, clauses);
    if (stage == nullptr)
        return give_up("DISTINCT on a value that no table can hold");
    return Linear{scan_of(stage)};
}

std::optional<Linear> Flattener::set_operation(Query *query, Node *node) {
    check_stack_depth();
    if (IsA(node, RangeTblRef)) {
        Scopes scopes{Scope(query)};
        int index = castNode(RangeTblRef, node)->rtindex;
        if (!join_entry(query, index, scopes))
            return std::nullopt;
        List *columns = NIL;
        pg::expand_entry(rt_fetch(index, query->rtable), index, 0, nullptr, &columns);
        Linear rows;
        for (const Scope &scope : scopes)
            rows.push_back(scope.select(columns));
        return rows;
    }

    const auto *operation = castNode(SetOperationStmt, node);
    if (operation->op != SETOP_UNION)
        return give_up(operation->op == SETOP_EXCEPT ? "EXCEPT" : "INTERSECT");
    Linear rows;
    for (Node *arm : {operation->larg, operation->rarg}) {
        std::optional<Linear> arm_rows = set_operation(query, arm);
        if (!arm_rows)
            return std::nullopt;
        rows.append(*arm_rows);
    }
    for (Block &block : rows)
        for (int i = 0; Node * &output : pg::each<Node>(block.outputs)) {
            output =
                coerce(output, {list_nth_oid(operation->colTypes, i), -1, list_nth_oid(operation->colCollations, i)});
            i++;
        }
    return operation->all ? rows : distinct(rows, operation->groupClauses);
}

std::optional<Linear> Flattener::subquery(Query *query) {
    std::optional<Linear> rows = flatten(query);
    if (rows || !is_self_contained(query))
        return rows;
    const Stage *stage = recompute_stage(query, obstacle_);
    return can_store(stage->columns.span()) ? std::optional(Linear{scan_of(stage)}) : std::nullopt;
}

std::optional<Linear> Flattener::stored(const Linear &rows, const Query *query) {
    Stage *stage = stage_for(Stage::Kind::Linear, query);
    stage->input = rows;
    if (is_correlated(rows) || !can_store(stage->columns.span()))
        return give_up("a subquery that can be neither merged nor stored");
    return Linear{scan_of(stage)};
}

std::optional<Linear> Flattener::cte(const RangeTblEntry *entry) {
    int level = levels_.size() - 1 - static_cast<int>(entry->ctelevelsup);
    std::span<CommonTableExpr *> declared = pg::each<CommonTableExpr>(levels_[level]->cteList);
    const CommonTableExpr *found = *std::find_if(declared.begin(), declared.end(), [&](const CommonTableExpr *other) {
        return strcmp(other->ctename, entry->ctename) == 0;
    });
    for (const PlannedCte &planned : ctes_)
        if (planned.cte == found)
            return planned.rows;

    // Its query sits directly below the level that declares it, however deep the reference is.
    pg::Vector<Query *> reference_levels = std::exchange(levels_, levels_.copy());
    levels_.truncate(level + 1);
    auto *query = castNode(Query, found->ctequery);
    std::optional<Linear> rows = subquery(query);
    levels_ = reference_levels;
    if (rows && is_correlated(*rows))
        return give_up("a correlated WITH query");
    if (rows && found->cterefcount > 1 && rows->size() > max_merged_blocks)
        rows = stored(*rows, query);
    if (rows)
        ctes_.push_back({found, *rows});
    return rows;
}

bool Flattener::join(Query *query, Node *item, Scopes &scopes) {
    check_stack_depth();
    if (IsA(item, RangeTblRef))
        return join_entry(query, castNode(RangeTblRef, item)->rtindex, scopes);

    bool is_list = IsA(item, FromExpr);
    const auto *pair = reinterpret_cast<JoinExpr *>(item);
    if (!is_list && pair->jointype != JOIN_INNER) {
        obstacle_ = "an outer join";
        return false;
    }
    for (Node *side : pg::each<Node>(is_list ? castNode(FromExpr, item)->fromlist : list_make2(pair->larg, pair->rarg)))
        if (!join(query, side, scopes))
            return false;
    Node *condition = is_list ? castNode(FromExpr, item)->quals : pair->quals;
    if (!check(condition))
        return false;
    for (Scope &scope : scopes)
        scope.add_condition(condition);
    return true;
}

bool Flattener::join_entry(Query *query, int index, Scopes &scopes) {
    RangeTblEntry *entry = rt_fetch(index, query->rtable);
    switch (entry->rtekind) {
    case RTE_RELATION:
        if ((obstacle_ = capture_obstacle(entry)))
            return false;
        for (Scope &scope : scopes)
            scope.add_table(index);
        return true;
    case RTE_FUNCTION:
    case RTE_VALUES:
    case RTE_TABLEFUNC:
        if (!check(list_make3(entry->functions, entry->values_lists, entry->tablefunc)))
            return false;
        for (Scope &scope : scopes)
            scope.add_function(index);
        return true;
    case RTE_SUBQUERY:
    case RTE_CTE:
        break;
    default:
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("a stream table cannot read \"%s\"", entry->eref->aliasname));
    }

    std::optional<Linear> rows = entry->rtekind == RTE_CTE ? cte(entry) : subquery(entry->subquery);
    if (!rows)
        return false;
    int inputs = (*rows)[0].inputs.size();
    bool is_too_large =
        (scopes.size() > 1 && rows->size() > 1 && scopes.size() * rows->size() > max_merged_blocks) ||
        (inputs > 1 && scopes[0].input_count() > 0 && scopes[0].input_count() + inputs > max_merged_inputs);
    // Merging a security barrier would let the outer query's functions see the rows that it hides.
    if (is_too_large || entry->security_barrier) {
        Query *columns = pg::make_select();
        List *vars = NIL;
        pg::expand_entry(entry, index, 0, nullptr, &vars);
        for (Node *var : pg::each<Node>(vars))
            pg::add_output(columns, var);
        if (!(rows = stored(*rows, columns)))
            return false;
    }
    Scopes joined;
    for (const Scope &scope : scopes)
        for (const Block &block : *rows)
            joined.push_back(scope.joined_with(index, block));
    scopes = joined;
    return true;
}

} // namespace

Stage *root_stage(Query *query) {
    Flattener flattener;
    std::optional<Linear> rows = flattener.flatten(query);
    if (!rows)
        return recompute_stage(query, flattener.obstacle());
    Stage *stage = stage_for(Stage::Kind::Linear, query);
    stage->input = *rows;
    return stage;
}

} // namespace trickle::plan
