// A count and sums are their own state. A query that shows just those needs no second table, and half the writes.
#include "plan/rewrites/keys.hpp"

namespace trickle::plan {

namespace {

/// A sum also counts its values, by their scale. The group's size tells that if all its rows have one, of one scale.
bool is_told_by_result(const Stage &fold, const Accumulator &accumulator) {
    auto is_regular = [&](const Block &block) {
        return is_never_null(block, accumulator.argument) &&
               (accumulator.kind == Accumulation::IntegerSum ||
                exprTypmod(pg::nth(block.outputs, accumulator.argument)) >= 0);
    };
    bool is_sum = accumulator.kind == Accumulation::IntegerSum || accumulator.kind == Accumulation::NumericSum;
    return accumulator.kind == Accumulation::Count || (is_sum && fold.input.size() == 1 && is_regular(fold.input[0]));
}

/// The fold that the stage reads with no join and no condition, if any.
const Stage *shown_fold(const Stage &stage) {
    if (stage.kind != Stage::Kind::Linear || stage.input.size() != 1)
        return nullptr;
    const Block &block = stage.input[0];
    const Stage *read = block.inputs.size() == 1 && !block.inputs[0].is_lookup ? block.inputs[0].stage : nullptr;
    return read && read->kind == Stage::Kind::Fold && block.conditions == NIL ? read : nullptr;
}

} // namespace

void merge_last_fold(Circuit &circuit) {
    const Stage &root = circuit.root(), *fold = shown_fold(root);
    int keys = fold ? fold->fold.keys.size() : 0;
    if (keys == 0 || !circuit.key || root.columns.size() < keys ||
        !bms_equal(pg::set_of(circuit.key->columns), bms_add_range(nullptr, 0, keys - 1)))
        return;

    pg::Vector<FoldColumn> columns;
    for (Node *output : pg::each<Node>(root.input[0].outputs)) {
        if (!IsA(output, Var))
            return;
        int number = castNode(Var, output)->varattno - 1;
        FoldColumn column = fold->fold.columns[number];
        if (columns.size() < keys ? number != columns.size() || column.accumulator >= 0 : number < keys)
            return;
        columns.push_back(column);
    }
    for (int i = 0; i < fold->fold.accumulators.size(); i++)
        if (!columns.contains({i}) || !is_told_by_result(*fold, fold->fold.accumulators[i]))
            return;

    auto *merged = pg::make<Stage>(*fold);
    merged->columns = root.columns;
    merged->names = root.names;
    merged->fold.columns = columns;
    merged->fold.is_shown_whole = true;
    circuit.stages.truncate(circuit.stages.size() - 1);
    circuit.stages.back() = merged;
}

} // namespace trickle::plan
