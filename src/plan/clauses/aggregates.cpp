// Each aggregate is kept by the method that suits it. A fold takes those that it can. The others get stages of their
// own, *sides*, whose results go into that fold as further rows. So nothing has to be joined.
#include "plan/clauses/aggregates.hpp"

#include "plan/clauses/correlation.hpp"
#include "plan/stages/calls.hpp"
#include "plan/stages/fold.hpp"
#include "plan/stages/keyed.hpp"
#include "plan/stages/tree.hpp"
#include "plan/stages/nearest.hpp"
#include "plan/stages/block.hpp"

namespace trickle::plan {

namespace {

using Keys = pg::Vector<SortGroupClause *>;

/// What the aggregate gives for no rows, which for one that we know nothing about only the server can say.
Node *value_for_no_rows(Node *aggregate) {
    Query *query = pg::make_select();
    query->hasAggs = true;
    query->jointree->quals = pg::bool_const(false);
    pg::add_output(query, pg::rewrite(aggregate, [](Node *node) {
                       return IsA(node, Var) ? pg::ColumnType::of(node).null() : nullptr;
                   }));
    return pg::scalar_subquery(query);
}

enum class Way { Sample, Fold, Distinct, Tree, Keyed };

/// What a DISTINCT aggregate tells its values apart by. No table can hold an anonymous row, so of that the fields.
List *distinct_values(const Aggref *aggregate) {
    List *values = NIL;
    for (Node *argument : pg::each<Node>(arguments_of(aggregate)))
        values = IsA(argument, RowExpr) && exprType(argument) == RECORDOID
                     ? list_concat(values, castNode(RowExpr, argument)->args)
                     : lappend(values, argument);
    return values;
}

bool can_take_distinct_first(const Aggref *aggregate) {
    pg::Vector<pg::ColumnType> types = pg::types_of(distinct_values(aggregate));
    auto is_usual = [&](const SortGroupClause *clause) {
        Oid type = exprType(get_sortgroupclause_expr(const_cast<SortGroupClause *>(clause), aggregate->args));
        return clause->eqop == lookup_type_cache(type, TYPECACHE_EQ_OPR)->eq_opr;
    };
    return can_store(types.span()) &&
           std::ranges::all_of(pg::each<SortGroupClause>(aggregate->aggdistinct), is_usual) &&
           std::ranges::all_of(types, [](pg::ColumnType type) { return pg::default_clause(type.type) != nullptr; });
}

Way way_for(Node *value, const Keys &keys) {
    const Aggref *aggregate = aggregate_in(value);
    if (aggregate == nullptr)
        return Way::Sample;
    if (pg::Vector<Measure> unused; IsA(value, Aggref) && fold_aggregate(aggregate, unused))
        return Way::Fold;
    if (aggregate->aggdistinct)
        return can_take_distinct_first(aggregate) ? Way::Distinct : Way::Keyed;
    return std::ranges::all_of(keys, &SortGroupClause::sortop) && fits_tree(value) ? Way::Tree : Way::Keyed;
}

Bitmapset *columns_in(const void *expression) {
    Bitmapset *columns = nullptr;
    pg::each_node(expression, [&](Node *node, int) {
        if (IsA(node, Var))
            columns = bms_add_member(columns, castNode(Var, node)->varattno);
    });
    return columns;
}

/// A copy of the value in which `change` has altered the aggregate.
template <class Change>
Node *with_aggregate(Node *value, Change change) {
    Node *copy = pg::copy(value);
    change(*aggregate_in(copy));
    return copy;
}

Stage *keyed_stage(const Frame &frame, const Linear &rows, const Keys &keys, List *values) {
    Node *hardest =
        *std::ranges::find(pg::each<Node>(values), Way::Keyed, [&](Node *value) { return way_for(value, keys); });
    Stage *stage =
        begin_keyed(frame, rows, keys, NIL, psprintf("aggregate %s()", get_func_name(aggregate_in(hardest)->aggfnoid)));
    Query *query = stage->keyed.query;
    query->hasAggs = true;
    for (int key = 0; key < keys.size(); key++)
        query->groupClause = lappend(query->groupClause, pg::clause_for(keys[key], key + 1));
    for (Node *value : pg::each<Node>(values))
        pg::add_output(query, value);
    finish_keyed(stage);
    return stage;
}

/// The values are of the same arguments. Only the coming and going of a distinct one reaches their own stages.
Block distinct_side(const Frame &frame, const Linear &rows, const Keys &keys, List *values) {
    List *outputs = vars_for(types_of(rows).span().first(keys.size())), *plain = NIL;
    Keys clauses = keys.copy();
    for (Node *value : pg::each<Node>(distinct_values(aggregate_in(pg::nth(values, 0))))) {
        outputs = lappend(outputs, value);
        clauses.push_back(pg::default_clause(exprType(value)));
    }
    Block distinct = scan_of(fold_stage(frame, rows, outputs, clauses, {}));

    for (Node *value : pg::each<Node>(values))
        plain = lappend(plain, with_aggregate(value, [&](Aggref &aggregate) {
                            int next = keys.size();
                            for (TargetEntry *argument : pg::each<TargetEntry>(aggregate.args))
                                if (IsA(argument->expr, RowExpr) && exprType(pg::node(argument->expr)) == RECORDOID)
                                    for (Node *&field : pg::each<Node>(castNode(RowExpr, argument->expr)->args))
                                        field = pg::nth(distinct.outputs, next++);
                                else
                                    argument->expr = pg::expr(pg::nth(distinct.outputs, next++));
                            // The server gives an aggregate its distinct values in order.
                            aggregate.aggorder = std::exchange(aggregate.aggdistinct, NIL);
                        }));
    return group_rows(frame, {distinct}, keys, plain);
}

/// One row for each group: the keys, then the values.
Block side_for(const Frame &frame, Linear rows, Keys keys, Way way, List *given) {
    if (auto *condition = pg::node(aggregate_in(pg::nth(given, 0))->aggfilter))
        rows = filter(rows, condition);
    List *columns = vars_for(types_of(rows).span()), *values = NIL;
    bool adds_key = keys.empty();
    if (adds_key) {
        rows = project(rows, lcons(pg::bool_const(true), columns));
        columns = list_copy_tail(vars_for(types_of(rows).span()), 1);
        keys = {pg::default_clause(BOOLOID)};
    }
    for (Node *value : pg::each<Node>(given))
        values =
            lappend(values, with_aggregate(substitute(value, columns), [](Aggref &own) { own.aggfilter = nullptr; }));

    Block side = way == Way::Distinct ? distinct_side(frame, rows, keys, values)
                 : way == Way::Tree   ? tree_stage(frame, rows, keys, values)
                                      : scan_of(keyed_stage(frame, rows, keys, values));
    side.outputs = list_copy_tail(side.outputs, adds_key);
    return side;
}

bool can_share_side(Way way, Node *one, Node *other) {
    const Aggref *a = aggregate_in(one), *b = aggregate_in(other);
    return equal(a->aggfilter, b->aggfilter) && (way == Way::Distinct ? equal(distinct_values(a), distinct_values(b))
                                                 : way == Way::Tree   ? can_share_tree(one, other)
                                                                      : bms_equal(columns_in(one), columns_in(other)));
}

/// Adds measures for all the values, and returns those as expressions of them.
List *measure(const Frame &frame, const Linear &rows, const Keys &keys, List *values, pg::Vector<Measure> &measures) {
    auto add = [&](Measure one, const Block *side = nullptr) {
        one.side = side;
        measures.push_back(one);
        return one.type.var(1, measures.size());
    };
    List *results = list_copy(values);
    Bitmapset *done = nullptr;
    for (int i = 0; i < list_length(values); i++) {
        Node *value = pg::nth(values, i);
        Way way = way_for(value, keys);
        if (way == Way::Sample || way == Way::Fold)
            pg::each<Node>(results)[i] =
                way == Way::Fold ? fold_aggregate(castNode(Aggref, value), measures) : add(Measure::sample(value));
        if (way == Way::Sample || way == Way::Fold || bms_is_member(i, done))
            continue;

        pg::Vector<int> numbers;
        List *together = NIL;
        for (int other = i; other < list_length(values); other++)
            if (Node *candidate = pg::nth(values, other); !bms_is_member(other, done) &&
                                                          way_for(candidate, keys) == way &&
                                                          can_share_side(way, value, candidate)) {
                done = bms_add_member(done, numbers.push_back(other));
                together = lappend(together, candidate);
            }
        const auto *side = pg::make<Block>(side_for(frame, rows, keys, way, together));
        for (int j = 0; j < numbers.size(); j++) {
            Node *own = pg::nth(together, j),
                 *result = add(Measure::sample(column(pg::types_of(side->outputs), keys.size() + j)), side);
            // The others are null for no rows.
            if (IsA(own, Aggref) && (way != Way::Tree || !castNode(Aggref, own)->aggdirectargs))
                result = pg::when(less_than(pg::int8_const(0), add(Measure::count(pg::bool_const(true)), side)), result,
                                  value_for_no_rows(own));
            pg::each<Node>(results)[numbers[j]] = result;
        }
    }
    return results;
}

/// Without keys of its own there is one group even if there are no rows.
Block group_by_fold(const Frame &frame, const Linear &rows, const Correlation &correlation, const Keys &keys,
                    List *values) {
    pg::Vector<Measure> measures;
    List *results = measure(frame, rows, keys, values, measures);
    int own_keys = keys.size() - correlation.keys.size();
    const Stage *stage = fold_stage(frame, rows, keys, measures);
    bool is_looked_up = own_keys == 0 && !keys.empty();
    Block block = is_looked_up ? correlation.look_up(stage) : correlation.scan(stage);
    List *measured = list_copy_tail(block.outputs, own_keys);
    for (int i = 0; is_looked_up && i < measures.size(); i++)
        if (measures[i].kind == Accumulation::Count)
            lfirst(list_nth_cell(measured, i)) = pg::coalesce(pg::nth(measured, i), pg::int8_const(0));
    block.outputs =
        list_concat(list_copy_head(block.outputs, own_keys), castNode(List, substitute(pg::node(results), measured)));
    return block;
}

/// Whether every change has to read its group again anyway, so that one keyed stage does for all the values.
bool are_all_keyed(List *values, const Keys &keys) {
    Bitmapset *reread = nullptr;
    for (Node *value : pg::each<Node>(values))
        if (way_for(value, keys) == Way::Keyed && !aggregate_in(value)->aggfilter)
            reread = bms_add_members(bms_add_range(reread, 0, keys.size()), columns_in(value));
    return reread && std::ranges::all_of(pg::each<Node>(values), [&](Node *value) {
               return !aggregate_in(value) || way_for(value, keys) == Way::Keyed ||
                      bms_is_subset(columns_in(value), reread);
           });
}

Block group_by_recompute(const Frame &frame, const Linear &rows, const Correlation &correlation, const Keys &keys,
                         List *values) {
    const Stage *stage = keyed_stage(frame, rows, keys, values);
    int own_keys = keys.size() - correlation.keys.size();
    Block block = own_keys > 0 ? correlation.scan(stage) : correlation.look_up(stage);
    auto *found = static_cast<Node *>(llast(block.outputs));
    block.outputs = list_copy_head(block.outputs, own_keys + list_length(values));
    for (int i = 0; own_keys == 0 && i < list_length(values); i++)
        if (Node *value = pg::nth(values, i); aggregate_in(value))
            lfirst(list_nth_cell(block.outputs, i)) =
                pg::when(found, pg::nth(block.outputs, i), value_for_no_rows(value));
    return block;
}

/// The greatest value up to an outer one, or the least from it on, is an as-of lookup.
std::optional<Block> extreme_as_of(const Frame &frame, const Linear &given, Node *value) {
    pg::Vector<Measure> measures;
    if (!IsA(value, Aggref) || !fold_aggregate(castNode(Aggref, value), measures) ||
        (measures[0].kind != Accumulation::Min && measures[0].kind != Accumulation::Max))
        return std::nullopt;
    Linear rows = project(given, list_make1(pg::with_collation(measures[0].argument, measures[0].collation)));
    List *order = list_make1(pg::clause_for(pg::default_clause(types_of(rows)[0].type), 1));
    order = measures[0].kind == Accumulation::Max ? reversed(order) : order;
    std::optional<Block> first = is_as_of(rows, order) && types_of(rows)[0].type == exprType(value)
                                     ? nearest_rows(frame, rows, order, 1, 0)
                                     : std::nullopt;
    if (first && (first = at_most_one({*first})))
        first->outputs = list_copy_head(first->outputs, 1);
    return first;
}

} // namespace

Block group_rows(const Frame &frame, const Linear &given, const pg::Vector<SortGroupClause *> &own_keys,
                 List *given_values) {
    if (own_keys.empty() && list_length(given_values) == 1)
        if (std::optional<Block> extreme = extreme_as_of(frame, given, pg::nth(given_values, 0)))
            return *extreme;
    Linear rows = given;
    Correlation correlation = decorrelate(frame, rows);
    pg::Vector<SortGroupClause *> keys;
    List *values = NIL;
    auto put_correlation_first = [&] {
        keys = correlation.keys.copy();
        keys.append(own_keys);
        values = pg::rewrite(given_values, [&](Node *node) {
            return IsA(node, Var) ? column(types_of(rows), castNode(Var, node)->varattno - 1 + correlation.keys.size())
                                  : nullptr;
        });
    };
    if (own_keys.empty() && correlation.is_needed())
        correlation.ensure_key(rows);
    put_correlation_first();
    if (!are_all_keyed(values, keys))
        return group_by_fold(frame, rows, correlation, keys, values);
    if (own_keys.empty())
        correlation.ensure_key(rows);
    put_correlation_first();
    return group_by_recompute(frame, rows, correlation, keys, values);
}

} // namespace trickle::plan
