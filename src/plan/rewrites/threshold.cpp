#include "plan/rewrites/threshold.hpp"

#include "plan/stages/calls.hpp"
#include "pg/catalog/catalog.hpp"
#include "pg/ddl/ddl.hpp"

extern "C" {
#include "catalog/pg_operator.h"
}

namespace trickle::plan {

namespace {

constexpr std::initializer_list<Oid> note_arguments = {BOOLOID, FLOAT8OID, FLOAT8OID, FLOAT8OID};

} // namespace

Node *changing_near(Node *test, Node *value, Node *bound, double slack) {
    // Floats round.
    constexpr double least_slack = 0.001;
    return call_private("changes_near", note_arguments, BOOLOID,
                        list_make4(test, value, bound, pg::float8_const(slack + least_slack)));
}

Node *Comparison::widened(Node *bound, int direction) const {
    return slack == 0 ? bound : pg::call(F_FLOAT8PL, FLOAT8OID, list_make2(bound, pg::float8_const(slack * direction)));
}

std::optional<Comparison> as_comparison(Node *node, int varno) {
    if (const auto *note = reinterpret_cast<FuncExpr *>(node);
        IsA(node, FuncExpr) && note->funcid >= FirstNormalObjectId &&
        note->funcid == pg::find_function(pg::store_schema, "changes_near", note_arguments)) {
        std::optional<Comparison> near = as_comparison(
            pg::compare(Float8LessOperator, pg::nth(note->args, 1), pg::nth(note->args, 2), InvalidOid), varno);
        if (near)
            near->slack = DatumGetFloat8(llast_node(Const, note->args)->constvalue);
        return near && near->bound_side == 1 ? near : std::nullopt;
    }
    const auto *test = reinterpret_cast<OpExpr *>(node);
    if (!is_opclause(node) || !pg::is_comparison(test->opno) || !OidIsValid(get_negator(test->opno)))
        return std::nullopt;
    auto reads = [&](Node *side, bool own) {
        return pg::any_node(
            side, [&](Node *part, int) { return IsA(part, Var) && (castNode(Var, part)->varno == varno) == own; });
    };
    // The operand of a simple CASE means nothing outside it.
    if (pg::any_node(node, [](Node *part, int) { return IsA(part, CaseTestExpr) || IsA(part, SubLink); }))
        return std::nullopt;
    for (int side : {0, 1})
        if (Comparison comparison{test, side};
            reads(comparison.bound(), true) && !reads(comparison.bound(), false) && !reads(comparison.value(), true))
            return comparison;
    return std::nullopt;
}

Node *Comparison::integer() const {
    Oid cast = is_funcclause(value()) ? castNode(FuncExpr, value())->funcid : InvalidOid;
    bool widens = cast == F_NUMERIC_INT2 || cast == F_NUMERIC_INT4 || cast == F_NUMERIC_INT8;
    return widens ? pg::nth(castNode(FuncExpr, value())->args, 0) : nullptr;
}

const Var *Comparison::column() const {
    Node *compared = pg::strip_relabels(integer() ? integer() : value());
    return IsA(compared, Var) ? castNode(Var, compared) : nullptr;
}

std::optional<pg::Vector<Comparison>> threshold_comparisons(const Block &block, int input) {
    const Input &single = block.inputs[input];
    if (single.stage == nullptr || !single.stage->has_one_row() || single.is_lookup)
        return std::nullopt;
    pg::Vector<Comparison> comparisons;
    auto take_out = [&](Node *node) -> Node * {
        std::optional<Comparison> comparison = as_comparison(node, input + 1);
        if (comparison)
            comparisons.push_back(*comparison);
        return comparison ? pg::bool_const(true) : nullptr;
    };
    Block rest = {block.inputs, pg::rewrite(block.conditions, take_out), pg::rewrite(block.outputs, take_out)};
    return rest.columns_read(input) == nullptr ? std::optional(comparisons) : std::nullopt;
}

} // namespace trickle::plan
