// Where a subquery is tied to the enclosing row only by equalities, their inner sides become its keys, and its
// stages know nothing of the enclosing query. Otherwise it is joined to a *domain*: the distinct values that the
// enclosing query has for the Vars in question, which then are the keys.
#include "plan/clauses/correlation.hpp"

#include "plan/stages/block.hpp"
#include "plan/stages/calls.hpp"
#include "plan/stages/fold.hpp"
#include "plan/rewrites/keys.hpp"
#include "plan/rewrites/ranges.hpp"

namespace trickle::plan {

namespace {

std::optional<Correlation> by_equalities(Linear &rows) {
    Correlation correlation;
    Linear keyed;
    for (const Block &block : rows) {
        Block inner = {block.inputs.copy()};
        Correlation own;
        for (Node *condition : pg::each<Node>(block.conditions)) {
            std::optional<Tie> tie = Tie::of(condition);
            if (tie && tie->strategy() == BTEqualStrategyNumber && pg::default_clause(exprType(tie->inner))) {
                own.keys.push_back(pg::default_clause(exprType(tie->inner)));
                inner.outputs = lappend(inner.outputs, tie->inner);
                pg::ColumnType type = {exprType(tie->inner), -1, exprCollation(tie->inner)};
                own.match = lappend(own.match, tie->holds_for(type.var(1, own.keys.size())));
            } else if (has_outer_var(condition) && !has_own_var(condition)) {
                own.match = lappend(own.match, condition);
            } else {
                inner.conditions = lappend(inner.conditions, condition);
            }
        }
        inner.outputs = list_concat(inner.outputs, block.outputs);
        if (has_outer_var(inner.expressions()) || (!keyed.empty() && !equal(own.match, correlation.match)))
            return std::nullopt;
        correlation = own;
        keyed.push_back(inner);
    }
    rows = keyed;
    return correlation;
}

/// Whether there are no rows when the enclosing Var is null.
bool rejects_null(const Linear &rows, Node *var) {
    auto is_var = [&](Node *operand) { return equal(pg::strip_relabels(operand), var); };
    auto rejects = [&](Node *condition) {
        return is_opclause(condition) && op_strict(castNode(OpExpr, condition)->opno) &&
               std::ranges::any_of(pg::each<Node>(castNode(OpExpr, condition)->args), is_var);
    };
    return std::ranges::all_of(rows.span(), [&](const Block &block) {
        return std::ranges::any_of(pg::each<Node>(block.conditions), rejects);
    });
}

/// A stage with the distinct values of these Vars of the enclosing queries that meet the conditions,
/// and the column of each. Equal values that look different may give different results, so it keeps them apart.
Stage *domain_of(const Frame &frame, List *vars, List *conditions, pg::Vector<int> &columns) {
    Scopes scopes = copy_scopes(frame.parent->scopes);
    for (Scope &scope : scopes)
        scope.add_condition(conditions ? moved_up(pg::all_of(conditions), -1) : nullptr);
    Linear values = select(scopes, castNode(List, moved_up(pg::node(vars), -1)));
    int first = decorrelate(*frame.parent, values).keys.size();
    pg::Vector<pg::ColumnType> types = types_of(values);

    // The keys of the enclosing level's own correlation are dropped: a domain may have too many values.
    List *keys = NIL;
    pg::Vector<SortGroupClause *> clauses;
    pg::Vector<Measure> samples;
    for (int i = first; i < types.size(); i++) {
        bool is_own_key = pg::equal_means_identical(types[i]);
        keys = lappend(keys, is_own_key ? column(types, i) : image_of(column(types, i)));
        clauses.push_back(pg::default_clause(is_own_key ? types[i].type : BYTEAOID));
        columns.push_back(is_own_key ? i - first : types.size() - first + samples.size());
        if (!is_own_key)
            samples.push_back(Measure::sample(column(types, i)));
    }
    return fold_stage(frame, values, keys, clauses, samples);
}

/// The block of just the table that the Vars are columns of, if that is all that the enclosing query's rows are so far.
/// Its outputs are the columns of a key.
std::optional<Block> outer_table(const Frame &parent, List *vars) {
    const auto *first = linitial_node(Var, vars);
    auto is_column = [&](const Var *var) {
        return var->varlevelsup == 1 && var->varno == first->varno && var->varattno > 0;
    };
    if (parent.scopes.size() != 1 || !std::ranges::all_of(pg::each<Var>(vars), is_column) ||
        first->varno >= first_added_entry || rt_fetch(first->varno, parent.query->rtable)->rtekind != RTE_RELATION)
        return std::nullopt;
    Block all = parent.scopes[0].select(castNode(List, moved_up(pg::node(vars), -1)));
    auto reads_more = [](const void *tree) {
        return pg::any_node(tree, [](Node *node, int) {
            return IsA(node, Var) && (castNode(Var, node)->varlevelsup > 0 || castNode(Var, node)->varno != 1);
        });
    };
    auto adds_no_rows = [](const Input &input) {
        return input.has_one_row() || (input.stage && input.stage->kind == Stage::Kind::Nearest);
    };
    // The key is stored, so the role must be allowed to read it.
    if (reads_more(all.outputs) || all.inputs.empty() || all.inputs[0].kind != Input::Kind::Table ||
        all.inputs[0].is_lookup || !std::ranges::all_of(all.inputs.span().subspan(1), adds_no_rows) ||
        pg_class_aclcheck(all.inputs[0].table, GetUserId(), ACL_SELECT) != ACLCHECK_OK)
        return std::nullopt;
    Block table = {{all.inputs[0]}, NIL, key_columns(all.inputs[0])};
    for (Node *condition : pg::each<Node>(all.conditions))
        if (!reads_more(condition))
            table.conditions = lappend(table.conditions, condition);
    return table.outputs ? std::optional(table) : std::nullopt;
}

/// With no domain to store, the user's indexes lead from a changed row to the outer rows, and their key leads back.
/// But outer rows with the same values share no work, so unless `is_wanted`, that is only for joins on ranges.
std::optional<Correlation> by_outer_table(const Frame &frame, List *vars, Linear &rows, bool is_wanted) {
    std::optional<Block> table = outer_table(*frame.parent, vars);
    if (!table)
        return std::nullopt;
    Linear joined;
    for (const Block &block : rows) {
        Block &own = joined.push_back(replace_vars(block, [&](const Var *var) {
            return var->varlevelsup == 0 ? moved(var, 1, 0) : frame.parent->scopes[0].translate(moved(var, 0, -1));
        }));
        own.inputs.insert(0, table->inputs[0]);
        own.conditions = list_concat(own.conditions, table->conditions);
        own.outputs = list_concat_copy(table->outputs, own.outputs);
    }
    auto is_indexable = [](const RangeUse &use) { return OidIsValid(use.method); };
    if (!is_wanted && std::ranges::none_of(range_uses(joined[0], 0), is_indexable))
        return std::nullopt;

    Correlation correlation;
    for (Node *key : pg::each<Node>(table->outputs)) {
        const SortGroupClause *clause = correlation.keys.push_back(pg::default_clause(exprType(key)));
        correlation.match =
            lappend(correlation.match,
                    pg::compare(clause->eqop, pg::ColumnType::of(key).var(1, correlation.keys.size()),
                                moved(castNode(Var, key), linitial_node(Var, vars)->varno - 1, 1), exprCollation(key)));
    }
    rows = joined;
    return correlation;
}

/// Whether some row has `inner < outer` is a question about the least `inner`, and so on. That needs no domain.
std::optional<Block> exists_by_extremes(const Frame &frame, const Linear &rows) {
    if (rows.size() != 1)
        return std::nullopt;
    for (Node *condition : pg::each<Node>(rows[0].conditions)) {
        std::optional<Tie> tie = Tie::of(condition);
        if (!tie || tie->strategy() == BTEqualStrategyNumber)
            continue;
        int strategy = tie->strategy();
        Oid negator = get_negator(tie->comparison);
        bool is_unequal =
            OidIsValid(negator) && pg::own_strategy(negator, exprType(tie->inner)) == BTEqualStrategyNumber;
        Linear rest = {
            {rows[0].inputs, list_delete_ptr(list_copy(rows[0].conditions), condition), list_make1(tie->inner)}};
        bool is_ordered = OidIsValid(lookup_type_cache(exprType(tie->inner), TYPECACHE_CMP_PROC)->cmp_proc);
        std::optional<Correlation> correlation =
            (strategy != 0 || is_unequal) && is_ordered ? by_equalities(rest) : std::nullopt;
        if (!correlation)
            return std::nullopt;

        Node *value = column(types_of(rest), correlation->keys.size());
        pg::Vector<Measure> extremes;
        if (is_unequal || strategy < BTEqualStrategyNumber)
            extremes.push_back({Accumulation::Min, value, tie->collation, pg::ColumnType::of(value), "min"});
        if (is_unequal || strategy > BTEqualStrategyNumber)
            extremes.push_back({Accumulation::Max, value, tie->collation, pg::ColumnType::of(value), "max"});
        const Stage *stage = fold_stage(frame, rest, correlation->keys, extremes);
        Block block = correlation->keys.empty() ? scan_of(stage) : correlation->look_up(stage);
        List *tests = NIL;
        for (int i = 0; i < extremes.size(); i++)
            tests = lappend(tests, tie->holds_for(pg::nth(block.outputs, i)));
        Node *found = pg::all_of(lappend(correlation->keys.empty() ? correlation->match : NIL, pg::any_of(tests)));
        block.outputs = list_make1(pg::boolean_test(found, IS_TRUE));
        return block;
    }
    return std::nullopt;
}

Block padded(Block block, Node *found) {
    List *outputs = NIL;
    for (Node *output : pg::each<Node>(block.outputs)) {
        bool is_null_anyway =
            block.inputs.size() == 1 && block.conditions == NIL && IsA(output, Var) && !has_outer_var(output);
        outputs = lappend(outputs, is_null_anyway ? output : pg::when(found, output));
    }
    return {block.inputs, NIL, lappend(outputs, found)};
}

/// Makes the block's one input a lookup by its conditions. `key` is a column that is not null in a row that matches.
Block as_lookup(Block block, Node *key) {
    block.inputs[0].is_lookup = true;
    block.inputs[0].match = std::exchange(block.conditions, NIL);
    return padded(block, pg::null_test(key, IS_NOT_NULL));
}

} // namespace

std::optional<Tie> Tie::of(Node *condition) {
    if (!is_opclause(condition) || list_length(castNode(OpExpr, condition)->args) != 2)
        return std::nullopt;
    const auto *comparison = castNode(OpExpr, condition);
    Tie tie{comparison->opno, get_leftop(comparison), get_rightop(comparison), comparison->inputcollid};
    if (has_outer_var(tie.inner))
        tie = {get_commutator(tie.comparison), tie.outer, tie.inner, tie.collation};
    if (!OidIsValid(tie.comparison) || has_outer_var(tie.inner) || has_own_var(tie.outer) || !has_outer_var(tie.outer))
        return std::nullopt;
    tie.inner = pg::with_collation(tie.inner, tie.collation);
    return tie;
}

void Correlation::ensure_key(Linear &rows) {
    if (!keys.empty())
        return;
    keys.push_back(pg::default_clause(BOOLOID));
    Linear keyed;
    for (Block block : rows) {
        block.outputs = lcons(pg::bool_const(true), list_copy(block.outputs));
        keyed.push_back(block);
    }
    rows = keyed;
}

Block Correlation::scan(const Stage *stage) const {
    Block block = scan_of(stage);
    block.conditions = list_copy(match);
    block.outputs = list_copy_tail(block.outputs, keys.size());
    return block;
}

Block Correlation::look_up(const Stage *stage) const {
    return as_lookup(scan(stage), column(stage->columns, 0));
}

Correlation by_domain(const Frame &frame, Linear &rows, bool by_row) {
    List *vars = NIL;
    for (const Block &block : rows)
        pg::each_node(block.expressions(), [&](Node *node, int) {
            if (IsA(node, Var) && castNode(Var, node)->varlevelsup > 0)
                pg::intern(vars, moved(castNode(Var, node), 0, 0));
        });
    if (std::optional<Correlation> own = by_outer_table(frame, vars, rows, by_row))
        return *own;
    pg::Vector<int> columns;
    List *outer_conditions = NIL;
    for (Node *condition : pg::each<Node>(rows.size() == 1 ? rows[0].conditions : NIL))
        if (has_outer_var(condition) && !has_own_var(condition))
            outer_conditions = lappend(outer_conditions, condition);
    const Stage *domain = domain_of(frame, vars, outer_conditions, columns);
    List *values = NIL;
    for (int index : columns)
        values = lappend(values, column(domain->columns, index));

    Correlation correlation;
    List *keys = NIL;
    auto add_key = [&](Node *inner, Node *outer, bool may_be_null) {
        SortGroupClause *clause = correlation.keys.push_back(pg::default_clause(exprType(inner)));
        keys = lappend(keys, inner);
        Node *key = pg::ColumnType::of(inner).var(1, correlation.keys.size());
        correlation.match =
            lappend(correlation.match, may_be_null ? pg::equal_or_both_null(clause, key, outer)
                                                   : pg::compare(clause->eqop, key, outer, exprCollation(inner)));
    };
    // Matching nulls can use an index but cannot be hashed, so a hash goes along.
    if (!std::ranges::all_of(pg::each<Node>(vars), [&](Node *var) { return rejects_null(rows, var); }))
        add_key(row_hash(values), row_hash(vars), false);
    for (int i = 0; i < list_length(vars); i++) {
        Node *inner = pg::nth(values, i), *outer = pg::nth(vars, i);
        if (pg::default_clause(exprType(inner)))
            add_key(inner, outer, !rejects_null(rows, outer));
        if (columns[i] != i)
            add_key(image_of(inner), image_of(outer), false);
    }

    Linear joined;
    for (const Block &block : rows) {
        Block &own = joined.push_back(replace_vars(block, [&](const Var *var) {
            return var->varlevelsup == 0 ? moved(var, 1, 0) : pg::nth(values, pg::intern(vars, moved(var, 0, 0)));
        }));
        own.inputs.insert(0, scan_of(domain).inputs[0]);
        own.outputs = list_concat_copy(keys, own.outputs);
    }
    rows = joined;
    return correlation;
}

bool is_tied_by_equalities(const Linear &rows) {
    Linear copy = rows;
    return by_equalities(copy).has_value();
}

Correlation decorrelate(const Frame &frame, Linear &rows) {
    check_stack_depth();
    if (!is_correlated(rows))
        return {};
    std::optional<Correlation> correlation = by_equalities(rows);
    return correlation ? *correlation : by_domain(frame, rows);
}

std::optional<Block> at_most_one(const Linear &rows) {
    if (rows.size() != 1)
        return std::nullopt;
    Block block = {rows[0].inputs.copy(), rows[0].conditions, rows[0].outputs};
    if (std::ranges::all_of(block.inputs, &Input::has_one_row)) {
        if (block.conditions == NIL)
            return Block{block.inputs, NIL, lappend(list_copy(block.outputs), pg::bool_const(true))};
        return padded(block, pg::boolean_test(pg::all_of(block.conditions), IS_TRUE));
    }
    // Whatever reads such a stage has its conditions.
    if (const Stage *stage = block.inputs[0].stage; block.inputs.size() == 1 && stage && stage->nearest.count == 1)
        return as_lookup(block, column(stage->columns, stage->columns.size() - 1));
    Node *key = block.inputs.size() == 1 ? pinned_key_column(block) : nullptr;
    return key ? std::optional(as_lookup(block, key)) : std::nullopt;
}

Block exists(const Frame &frame, const Linear &rows) {
    Linear bare = project(rows, NIL);
    std::optional<Block> block = at_most_one(bare);
    if (!block)
        block = exists_by_extremes(frame, bare);
    if (block)
        return *block;
    // The stage shows only which keys have rows, so a key with many does not make it change.
    Correlation correlation = decorrelate(frame, bare);
    correlation.ensure_key(bare);
    return correlation.look_up(fold_stage(frame, bare, correlation.keys, {}));
}

} // namespace trickle::plan
