#include "plan/rewrites/threshold.hpp"

namespace trickle::plan {

namespace {

std::optional<Comparison> as_comparison(Node *node, int varno) {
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

} // namespace

Node *Comparison::integer() const {
    Oid cast = is_funcclause(value()) ? castNode(FuncExpr, value())->funcid : InvalidOid;
    bool widens = cast == F_NUMERIC_INT2 || cast == F_NUMERIC_INT4 || cast == F_NUMERIC_INT8;
    return widens ? pg::nth(castNode(FuncExpr, value())->args, 0) : nullptr;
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
