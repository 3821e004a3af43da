#include "engine/joins/thresholds.hpp"

#include "plan/rewrites/threshold.hpp"
#include "plan/stages/block.hpp"

extern "C" {
#include "catalog/pg_operator.h"
#include "utils/float.h"
}

namespace trickle::engine {

namespace {

/// The block with the values of one row in the place of an input's columns.
plan::Block block_at(const plan::Block &block, int input, const RowShape &shape, Row row) {
    return plan::replace_vars(block, [&](const Var *var) -> Node * {
        if (var->varno != input + 1)
            return nullptr;
        return shape.constant(var->varattno - 1, row);
    });
}

/// A range of integers that takes in both numeric bounds, since an index on an integer serves no other.
Node *integers_around(Node *integer, const std::array<Node *, 2> &bounds) {
    // Up to here a double is exact to the unit.
    constexpr double largest = 1e15;
    auto as_double = [](Node *bound) {
        return DatumGetFloat8(DirectFunctionCall1(numeric_float8_no_overflow, castNode(Const, bound)->constvalue));
    };
    std::array values = {as_double(bounds[0]), as_double(bounds[1])};
    if (!std::ranges::all_of(values, [](double value) { return std::abs(value) < largest; }))
        return pg::bool_const(true);
    Oid family = lookup_type_cache(INT8OID, TYPECACHE_BTREE_OPFAMILY)->btree_opf;
    auto limit = [&](int16 strategy, double value) {
        return pg::compare(get_opfamily_member(family, getBaseType(exprType(integer)), INT8OID, strategy), integer,
                           pg::int8_const(static_cast<int64>(value)), InvalidOid);
    };
    return pg::all_of(list_make2(limit(BTGreaterEqualStrategyNumber, std::floor(std::ranges::min(values))),
                                 limit(BTLessEqualStrategyNumber, std::ceil(std::ranges::max(values)))));
}

/// Holds for the rows that pass a comparison with one of its bounds and not with the other: two ranges, of which
/// the server can mostly prove one empty.
Node *flips(const plan::Comparison &comparison, std::array<Node *, 2> bounds) {
    for (Node *&bound : bounds) {
        bound = pg::node(evaluate_expr(expression_planner(pg::expr(bound)), exprType(bound), exprTypmod(bound),
                                       exprCollation(bound)));
        if (castNode(Const, bound)->constisnull)
            return pg::bool_const(true);
    }
    if (comparison.slack != 0) {
        std::ranges::sort(bounds, float8_lt,
                          [](Node *bound) { return DatumGetFloat8(castNode(Const, bound)->constvalue); });
        Oid at_least = get_negator(Float8LessOperator);
        return pg::all_of(
            list_make2(pg::compare(at_least, comparison.value(), comparison.widened(bounds[0], -1), InvalidOid),
                       pg::compare(at_least, comparison.widened(bounds[1], 1), comparison.value(), InvalidOid)));
    }
    auto test = [&](Oid operation, Node *bound) {
        std::array<Node *, 2> operands = {comparison.value(), comparison.value()};
        operands[comparison.bound_side] = bound;
        return pg::compare(operation, operands[0], operands[1], comparison.test->inputcollid);
    };
    Oid passes = comparison.test->opno, fails = get_negator(passes);
    List *nonempty = NIL;
    for (auto [passed, failed] : {std::pair(bounds[0], bounds[1]), std::pair(bounds[1], bounds[0])})
        if (List *range = list_make2(test(passes, passed), test(fails, failed));
            !predicate_refuted_by(range, range, false))
            nonempty = lappend(nonempty, pg::all_of(range));
    Node *ranges = pg::any_of(nonempty);
    return comparison.integer() ? pg::all_of(list_make2(integers_around(comparison.integer(), bounds), ranges))
                                : ranges;
}

Node *with_parameters(Node *range, const plan::Comparison &comparison, Bindings &bindings) {
    return pg::rewrite(range, [&](Node *node) -> Node * {
        // An index may be on the very expression.
        if (equal(node, comparison.value()) || equal(node, comparison.integer()))
            return node;
        if (!IsA(node, Const) || exprType(node) == BOOLOID)
            return nullptr;
        const Const *value = bindings.inputs.push_back({.parameter = castNode(Const, node)}).parameter;
        Param *parameter = makeNode(Param);
        *parameter = {parameter->xpr,
                      PARAM_EXTERN,
                      bindings.inputs.size(),
                      value->consttype,
                      value->consttypmod,
                      value->constcollid,
                      -1};
        return pg::node(parameter);
    });
}

} // namespace

void bind_thresholds(const plan::Linear &rows, Bindings &bindings) {
    for (const plan::Block &block : rows)
        for (int input = 0; input < block.inputs.size(); input++) {
            std::optional<pg::Vector<plan::Comparison>> comparisons =
                bindings.has_changes(block.inputs[input]) ? plan::threshold_comparisons(block, input) : std::nullopt;
            if (!comparisons)
                continue;
            plan::Block bounds;
            for (const plan::Comparison &comparison : *comparisons)
                bounds.outputs = lappend(bounds.outputs, comparison.bound());
            const Delta &delta = *bindings.of(block.inputs[input]).delta;
            pg::Vector<List *> values;
            for (Delta::Cursor cursor(delta); cursor.next();)
                values.push_back(block_at(bounds, input, delta.shape(), cursor.row()).outputs);
            List *ranges = NIL;
            for (int i = 0; values.size() == 2 && i < comparisons->size(); i++)
                ranges = lappend(
                    ranges, with_parameters(flips((*comparisons)[i], {pg::nth(values[0], i), pg::nth(values[1], i)}),
                                            (*comparisons)[i], bindings));
            if (values.size() == 2)
                bindings.ranges.push_back({&block.inputs[input], pg::any_of(ranges)});
        }
}

} // namespace trickle::engine
