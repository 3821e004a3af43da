// Aggregating below a join. If a changed row of one table meets many rows of the other inputs, those are first folded
// by all that the rest of the block reads of them. The change then meets their groups, and a group counts as many times
// as it has rows. Sums, counts and extremes of their other columns are taken in part, and again by the fold above.
#include "plan/tuning/tuner.hpp"

#include "plan/stages/block.hpp"
#include "plan/stages/calls.hpp"
#include "plan/stages/fold.hpp"

extern "C" {
#include "utils/selfuncs.h"
}

namespace trickle::plan {

namespace {

/// The server takes a tenth of the rows for the groups of several columns when it cannot tell.
constexpr double min_reduction = 16;
/// Writing a group costs about as much as joining this many rows, and a stage as much as the other.
constexpr double joined_per_written = 4, joined_per_stage = 200;

bool is_integer(Oid type) {
    return type == INT2OID || type == INT4OID || type == INT8OID;
}

bool is_null(const Node *value) {
    return IsA(value, Const) && castNode(Const, value)->constisnull;
}

/// The function that the expression calls and its arguments, if it is a call.
std::pair<Oid, List *> call_in(Node *value) {
    return IsA(value, FuncExpr) ? std::pair(castNode(FuncExpr, value)->funcid, castNode(FuncExpr, value)->args)
           : IsA(value, OpExpr) ? std::pair(get_opcode(castNode(OpExpr, value)->opno), castNode(OpExpr, value)->args)
                                : std::pair<Oid, List *>();
}

/// Multiplications of exact numbers, and the casts that widen those.
bool is_product(Oid function) {
    constexpr Oid products[] = {F_INT2MUL,   F_INT24MUL,     F_INT28MUL,     F_INT4MUL,     F_INT42MUL,  F_INT48MUL,
                                F_INT8MUL,   F_INT82MUL,     F_INT84MUL,     F_NUMERIC_MUL, F_INT4_INT2, F_INT8_INT2,
                                F_INT8_INT4, F_NUMERIC_INT2, F_NUMERIC_INT4, F_NUMERIC_INT8};
    return std::ranges::count(products, function) > 0;
}

Node *product(Node *one, Node *other) {
    if (one == nullptr || equal(one, pg::int8_const(1)))
        return other;
    return exprType(one) == INT8OID && exprType(other) == INT8OID
               ? pg::call(F_INT8MUL, INT8OID, list_make2(one, other))
               : pg::call(F_NUMERIC_MUL, NUMERICOID, list_make2(as_numeric(one), as_numeric(other)));
}

/// One block of a fold, with a part of it about to become a fold of its own.
class Split {
  public:
    Split(const Stage &fold, const Block &block, const Part &part);

    bool is_possible() const { return is_possible_; }
    /// The part, with the keys as its outputs.
    Block groups() const { return part_.select(keys_); }
    /// Whether the new fold shows only which groups there are, so that most changes end there.
    bool shows_only_keys() const { return measures_.empty(); }
    /// Replaces the block with this index, and returns the new fold.
    Stage *apply(Tuner &tuner, Stage &fold, int index) const;

  private:
    /// What an accumulator is fed: a value that counts so many times.
    struct Feed {
        Node *value;
        Node *times;
        /// The value is the sum of several.
        bool is_total = false;
    };

    Node *key(Node *value);
    Node *by_keys(Node *expression);
    Node *measure(Measure measure);
    bool is_loose(Node *expression) const;
    Node *count_of(Node *value);
    Node *total_of(Node *value);
    bool add_factors(Node *value, Node *&inner, Node *&outer) const;
    template <class Convert>
    Node *by_cases(Node *value, Oid type, Convert convert);
    Feed feed(const Accumulator &accumulator, Feed given, bool is_read);

    const Part &part_;
    Block rest_;
    /// Expressions of the whole block. Until apply(), the new fold's measures are counted from `first_measure`.
    List *keys_ = NIL;
    pg::Vector<Measure> measures_;
    static constexpr int first_measure = 10'000;
    pg::Vector<Feed> feeds_;
    bool is_possible_ = true;
};

Node *Split::measure(Measure measure) {
    const Measure *same = std::ranges::find_if(measures_, [&](const Measure &other) {
        return other.kind == measure.kind && other.collation == measure.collation &&
               equal(other.argument, measure.argument);
    });
    int index = static_cast<int>(same - measures_.begin());
    if (index == measures_.size())
        measures_.push_back(measure);
    return part_.column(measure.type, first_measure + index);
}

Node *Split::key(Node *value) {
    pg::ColumnType type = pg::ColumnType::of(value);
    is_possible_ &= can_store({&type, 1});
    if (pg::default_clause(type.type) && pg::equal_means_identical(type))
        return part_.column(type, pg::intern(keys_, value));
    // Equal values that look different may give different results.
    pg::intern(keys_, image_of(value));
    return measure(Measure::sample(value));
}

/// The operands of a comparison are taken whole, so that a day makes one group where its moments would make many.
Node *Split::by_keys(Node *expression) {
    if (part_.covers(expression) && exprType(expression) != RECORDOID)
        return key(expression);
    if (IsA(expression, OpExpr)) {
        auto *call = pg::copy(castNode(OpExpr, expression));
        for (Node *&operand : pg::each<Node>(call->args))
            operand = by_keys(operand);
        return pg::node(call);
    }
    return pg::rewrite(expression,
                       [&](Node *node) { return IsA(node, Var) && part_.touches(node) ? key(node) : nullptr; });
}

/// Whether it can differ within a group.
bool Split::is_loose(Node *expression) const {
    return !list_member(keys_, expression) && pg::any_node(expression, [&](Node *node, int) {
        return IsA(node, Var) && part_.touches(node) && !list_member(keys_, node);
    });
}

/// For a CASE whose choice is the same throughout a group. Null for anything else, or if `convert` fails on an arm.
template <class Convert>
Node *Split::by_cases(Node *value, Oid type, Convert convert) {
    if (!IsA(value, CaseExpr) || castNode(CaseExpr, value)->arg)
        return nullptr;
    CaseExpr *choice = pg::copy(castNode(CaseExpr, value));
    choice->casetype = type;
    choice->casecollid = InvalidOid;
    for (CaseWhen *arm : pg::each<CaseWhen>(choice->args)) {
        arm->expr = pg::expr(by_keys(pg::node(arm->expr)));
        if (arm->result = pg::expr(convert(pg::node(arm->result))); arm->result == nullptr)
            return nullptr;
    }
    choice->defresult = pg::expr(convert(pg::node(choice->defresult)));
    return choice->defresult ? pg::node(choice) : nullptr;
}

/// Multiplies the loose factors into `inner`, and the others into `outer`. False if one is of both kinds.
bool Split::add_factors(Node *value, Node *&inner, Node *&outer) const {
    check_stack_depth();
    if (!is_loose(value) || part_.covers(value)) {
        Node *&side = is_loose(value) ? inner : outer;
        side = side ? product(as_numeric(side), value) : value;
        return is_integer(exprType(value)) || exprType(value) == NUMERICOID;
    }
    auto [function, arguments] = call_in(value);
    return is_product(function) && std::ranges::all_of(pg::each<Node>(arguments),
                                                       [&](Node *factor) { return add_factors(factor, inner, outer); });
}

/// In how many rows of a group the value is not null. Null if there is no telling.
Node *Split::count_of(Node *value) {
    check_stack_depth();
    auto unless_null = [&](Node *other, Node *count) {
        return pg::when(pg::null_test(by_keys(other), IS_NOT_NULL), count, pg::int8_const(0));
    };
    if (!is_loose(value))
        return unless_null(value, measure(Measure::count(pg::bool_const(true))));
    if (part_.covers(value))
        return measure(Measure::count(value));
    // A count is fed CASE WHEN value IS NOT NULL THEN true END.
    if (const auto *choice = reinterpret_cast<CaseExpr *>(value);
        IsA(value, CaseExpr) && !choice->arg && list_length(choice->args) == 1 && is_null(pg::node(choice->defresult)))
        if (const auto *only = linitial_node(CaseWhen, choice->args);
            equal(only->result, pg::bool_const(true)) && IsA(only->expr, NullTest) &&
            castNode(NullTest, only->expr)->nulltesttype == IS_NOT_NULL && !castNode(NullTest, only->expr)->argisrow)
            return count_of(pg::node(castNode(NullTest, only->expr)->arg));
    if (Node *inner = nullptr, *outer = nullptr; add_factors(value, inner, outer) && outer)
        return unless_null(outer, count_of(inner ? inner : pg::bool_const(true)));
    return by_cases(value, INT8OID, [&](Node *arm) { return count_of(arm); });
}

/// The sum of the value over a group, as a numeric. Null if there is no telling.
Node *Split::total_of(Node *value) {
    check_stack_depth();
    Node *inner = nullptr, *outer = nullptr;
    if (!add_factors(value, inner, outer))
        return by_cases(value, NUMERICOID, [&](Node *arm) { return total_of(arm); });
    if (inner == nullptr)
        return product(as_numeric(by_keys(outer)), measure(Measure::count(pg::bool_const(true))));
    // An infinite factor needs all the values of a group to have one sign.
    if (outer && exprType(outer) == NUMERICOID && exprTypmod(outer) < 0)
        key(pg::call(F_NUMERIC_CMP, INT4OID, list_make2(as_numeric(inner), as_numeric(pg::int8_const(0)))));
    Accumulation kind = is_integer(exprType(inner)) ? Accumulation::IntegerSum : Accumulation::NumericSum;
    Node *sum = measure({kind, inner, InvalidOid, {NUMERICOID}, "sum"});
    return outer ? product(as_numeric(by_keys(outer)), sum) : sum;
}

Split::Feed Split::feed(const Accumulator &accumulator, Feed given, bool is_read) {
    Node *value = given.value, *times = by_keys(given.times);
    bool is_sum = accumulator.kind == Accumulation::NumericSum ||
                  (accumulator.kind == Accumulation::IntegerSum && is_integer(exprType(value)));
    if (is_null(value))
        return {value, times};
    if (accumulator.is_extreme() && is_loose(value) && part_.covers(value))
        return {measure({accumulator.kind, value, accumulator.collation, pg::ColumnType::of(value), "extreme"}), times};
    if (accumulator.is_extreme() || accumulator.kind == Accumulation::Sample || !is_read)
        return {by_keys(value), times};
    if (Node *count = accumulator.kind == Accumulation::Count && is_loose(value) ? count_of(value) : nullptr)
        return {pg::bool_const(true), product(times, count)};
    if (Node *total = is_sum && is_loose(value) ? total_of(value) : nullptr)
        return {total, times, true};
    return {by_keys(value), product(times, measure(Measure::count(pg::bool_const(true))))};
}

/// An average of totals is divided by a count of its own.
void count_for_averages(Stage &stage) {
    Fold &fold = stage.fold;
    fold.columns = fold.columns.copy();
    fold.accumulators = fold.accumulators.copy();
    for (FoldColumn &column : fold.columns) {
        if (column.statistic != Statistic::Average || column.divisor >= 0)
            continue;
        Accumulator sum = fold.accumulators[column.accumulator];
        if (sum.kind == Accumulation::IntegerSum || sum.kind == Accumulation::NumericSum)
            column = {column.accumulator, Statistic::Plain,
                      fold.accumulators.intern({Accumulation::Count, sum.argument, InvalidOid, sum.times})};
    }
}

Split::Split(const Stage &given, const Block &block, const Part &part) : part_(part), rest_(part.rest()) {
    Stage stage = given;
    count_for_averages(stage);
    const Fold &fold = stage.fold;
    for (Node *&condition : pg::each<Node>(rest_.conditions))
        condition = by_keys(condition);
    for (Input &input : rest_.inputs) {
        List *match = list_copy(std::exchange(input.match, NIL));
        input = convert_input(input, [&](Node *list) {
            return pg::rewrite(list, [&](Node *node) { return IsA(node, Var) ? by_keys(node) : nullptr; });
        });
        for (Node *&condition : pg::each<Node>(input.match = match))
            condition = by_keys(condition);
    }
    rest_.outputs = list_copy_head(block.outputs, fold.keys.size());
    for (Node *&output : pg::each<Node>(rest_.outputs))
        output = by_keys(output);
    for (int i = 0; const Accumulator &accumulator : fold.accumulators) {
        auto reads = [&](const FoldColumn &column) { return column.accumulator == i || column.divisor == i; };
        Node *times = accumulator.times < 0 ? pg::int8_const(1) : pg::nth(block.outputs, accumulator.times);
        feeds_.push_back(feed(accumulator, {pg::nth(block.outputs, accumulator.argument), times},
                              std::ranges::any_of(fold.columns, reads)));
        i++;
    }
    // With no key a fold has a row even if its input has none. A single value, such as now(), would move all groups.
    is_possible_ &= keys_ != NIL && !pg::any_node(keys_, [&](Node *node, int) {
                        const Stage *read = IsA(node, Var) ? block.input_of(castNode(Var, node)).stage : nullptr;
                        return read && read->has_one_row();
                    });
}

Stage *Split::apply(Tuner &tuner, Stage &stage, int index) const {
    List *arguments = NIL;
    pg::Vector<Measure> measures = measures_.copy();
    for (Measure &each : measures)
        each.argument =
            pg::ColumnType::of(each.argument).var(1, list_length(keys_) + pg::intern(arguments, each.argument) + 1);
    Stage *below = tuner.fold(part_.select(list_concat_copy(keys_, arguments)), vars_for(pg::types_of(keys_).span()),
                              measures, "totals below a join");

    count_for_averages(stage);
    Fold &fold = stage.fold;
    // For each output, what it is in each block. Equal ones are shared.
    List *outputs = NIL;
    auto output = [&](auto value_in) {
        List *by_block = NIL;
        for (int i = 0; i < stage.input.size(); i++)
            by_block = lappend(by_block, value_in(i));
        return fold.keys.size() + pg::intern(outputs, pg::node(by_block));
    };
    for (int number = 0; Accumulator & accumulator : fold.accumulators) {
        const Feed &own = feeds_[number++];
        Accumulator old = accumulator;
        accumulator.kind = own.is_total ? Accumulation::NumericSum : old.kind;
        accumulator.argument = output([&](int i) {
            Node *value = pg::nth(stage.input[i].outputs, old.argument);
            if (i == index)
                return own.value;
            if (exprType(own.value) == exprType(value))
                return value;
            return own.is_total ? as_numeric(value) : pg::when(pg::null_test(value, IS_NOT_NULL), pg::bool_const(true));
        });
        if (old.times >= 0 || !IsA(own.times, Const))
            accumulator.times = output([&](int i) {
                return i == index      ? own.times
                       : old.times < 0 ? pg::int8_const(1)
                                       : pg::nth(stage.input[i].outputs, old.times);
            });
    }
    for (int i = 0; i < stage.input.size(); i++) {
        Block block = i == index ? rest_ : stage.input[i];
        block.outputs = list_copy_head(block.outputs, fold.keys.size());
        for (List *by_block : pg::each<List>(outputs))
            block.outputs = lappend(block.outputs, list_nth(by_block, i));
        auto in_place = [&](const Var *var) {
            return var->varattno > first_measure ? part_.column(pg::ColumnType::of(pg::node(const_cast<Var *>(var))),
                                                                var->varattno - 1 - first_measure + list_length(keys_))
                                                 : nullptr;
        };
        stage.input[i] = i == index ? part_.joined(replace_vars(block, in_place), below) : block;
    }
    return below;
}

/// Whether a change of the table meets so many rows of the part that folding one of the two is worth its writes.
bool is_worth_folding(Tuner &tuner, const Block &block, int varno, const Part &part, double groups) {
    const Input &table = block.inputs[varno - 1];
    double written = 0;
    for (int member : pg::members(part.members()))
        written += tuner.changes(block.inputs[member - 1]);
    // A stage has no estimate, but a row that meets anything meets a group.
    double fan_out = table.stage ? tuner.rows(part.select()) / groups
                                 : tuner.rows(Part(block, bms_add_member(bms_copy(part.members()), varno)).select()) /
                                       tuner.rows(Part(block, bms_make_singleton(varno)).select());
    if (fan_out < min_reduction)
        return false;
    bool pays = tuner.is_costly(table) ? fan_out > joined_per_stage
                                       : tuner.changes(table) * fan_out >
                                             joined_per_stage + joined_per_written * std::min(written, groups);
    if (pays)
        tuner.mark_costly(table);
    return pays;
}

double groups_of(const Tuner &tuner, const Split &split) {
    // The server takes an expression to have as many values as its columns, though it is there to have fewer.
    Block plain = split.groups();
    plain.outputs = NIL;
    double factor = 1;
    for (Node *key : pg::each<Node>(split.groups().outputs)) {
        bool is_plain = IsA(key, Var) || exprType(key) == BYTEAOID;
        plain.outputs = is_plain ? lappend(plain.outputs, key) : plain.outputs;
        factor *= is_plain ? 1 : DEFAULT_NUM_DISTINCT;
    }
    return std::min(tuner.distinct_rows(split.groups()), factor * tuner.distinct_rows(plain));
}

/// Folds what the changes of one input would meet, or else that table. False if it has done neither.
bool fold_for(Tuner &tuner, Stage &fold, int index, int varno) {
    Block block = fold.input[index];
    const Input &table = block.inputs[varno - 1];
    auto is_changing = [&] { return tuner.changes(table) > 0 || tuner.is_costly(table); };
    Bitmapset *others = bms_del_member(bms_add_range(nullptr, 1, block.inputs.size()), varno);
    for (Bitmapset *left = bms_copy(others); !bms_is_empty(left);) {
        Part met(block, connected_inputs(block, bms_next_member(left, -1), others)),
            own(block, bms_make_singleton(varno));
        left = bms_difference(left, connected_inputs(block, bms_next_member(left, -1), others));
        auto is_table = [&](int member) {
            return OidIsValid(block.inputs[member - 1].table) && !block.inputs[member - 1].is_lookup;
        };
        if (std::ranges::none_of(pg::members(met.members()), is_table))
            continue;
        if (Split split(fold, block, met); split.is_possible() && tuner.choose([&] {
                double groups = is_changing() ? groups_of(tuner, split) : 0;
                return groups > 0 && tuner.rows(met.select()) >= min_reduction * groups &&
                       is_worth_folding(tuner, block, varno, met, groups);
            })) {
            aggregate_early(tuner, *split.apply(tuner, fold, index));
            return true;
        }
        if (Split split(fold, block, own);
            !table.is_lookup && !table.stage && split.is_possible() && split.shows_only_keys() && tuner.choose([&] {
                return is_changing() && tuner.rows(own.select()) >= 2 * groups_of(tuner, split) &&
                       is_worth_folding(tuner, block, varno, met, 0);
            })) {
            split.apply(tuner, fold, index);
            return true;
        }
    }
    return false;
}

} // namespace

void aggregate_early(Tuner &tuner, Stage &fold) {
    check_stack_depth();
    for (int index = 0; fold.kind == Stage::Kind::Fold && index < fold.input.size(); index++)
        for (int varno = 1; varno <= fold.input[index].inputs.size(); varno++)
            // Each rewrite leaves the block with fewer tables.
            if (const Input &input = fold.input[index].inputs[varno - 1];
                (OidIsValid(input.table) || (input.stage && !input.stage->purpose && !input.stage->has_one_row())) &&
                fold_for(tuner, fold, index, varno))
                varno = 0;
}

} // namespace trickle::plan
