#include "plan/stages/fold.hpp"

#include "plan/stages/block.hpp"
#include "plan/stages/calls.hpp"
#include "plan/stages/aggregate.hpp"

extern "C" {
#include "catalog/pg_aggregate.h"
}

namespace trickle::plan {

namespace {

struct Method {
    Accumulation kind;
    Statistic statistic = Statistic::Plain;
};

std::optional<Method> sum_method(Oid function) {
    switch (function) {
    case F_COUNT_:
    case F_COUNT_ANY:
        return Method{Accumulation::Count};
    case F_SUM_INT2:
    case F_SUM_INT4:
    case F_SUM_INT8:
    case F_SUM_MONEY:
        return Method{Accumulation::IntegerSum};
    case F_AVG_INT2:
    case F_AVG_INT4:
    case F_AVG_INT8:
        return Method{Accumulation::IntegerSum, Statistic::Average};
    case F_SUM_NUMERIC:
        return Method{Accumulation::NumericSum};
    case F_AVG_NUMERIC:
        return Method{Accumulation::NumericSum, Statistic::Average};
    case F_SUM_FLOAT4:
    case F_SUM_FLOAT8:
        return Method{Accumulation::FloatSum};
    case F_AVG_FLOAT4:
    case F_AVG_FLOAT8:
        return Method{Accumulation::FloatSum, Statistic::Average};
    case F_SUM_INTERVAL:
        return Method{Accumulation::IntervalSum};
    case F_AVG_INTERVAL:
        return Method{Accumulation::IntervalSum, Statistic::Average};
    case F_BIT_AND_INT2:
    case F_BIT_AND_INT4:
    case F_BIT_AND_INT8:
        return Method{Accumulation::Bits, Statistic::And};
    case F_BIT_OR_INT2:
    case F_BIT_OR_INT4:
    case F_BIT_OR_INT8:
        return Method{Accumulation::Bits, Statistic::Or};
    case F_BIT_XOR_INT2:
    case F_BIT_XOR_INT4:
    case F_BIT_XOR_INT8:
        return Method{Accumulation::Bits, Statistic::Xor};
    default:
        return std::nullopt;
    }
}

/// An aggregate with a sort operator promises to return the first value in that order.
std::optional<Method> extreme_method(const Aggref *aggregate) {
    Oid order = GetSysCacheOid1(AGGFNOID, Anum_pg_aggregate_aggsortop, ObjectIdGetDatum(aggregate->aggfnoid));
    if (!OidIsValid(order) || getBaseType(linitial_oid(aggregate->aggargtypes)) != getBaseType(aggregate->aggtype))
        return std::nullopt;
    const TypeCacheEntry *type = lookup_type_cache(aggregate->aggtype, TYPECACHE_LT_OPR | TYPECACHE_GT_OPR);
    if (order != type->lt_opr && order != type->gt_opr)
        return std::nullopt;
    return Method{order == type->lt_opr ? Accumulation::Min : Accumulation::Max};
}

struct Spread {
    bool is_of_sample;
    bool is_deviation;

    Statistic statistic() const {
        if (is_deviation)
            return is_of_sample ? Statistic::SampleDeviation : Statistic::PopulationDeviation;
        return is_of_sample ? Statistic::SampleVariance : Statistic::PopulationVariance;
    }
};

/// Whether the type leaves so few digits that plain sums of the values and their squares give an exact spread().
bool has_few_digits(const Node *value) {
    constexpr int max_precision = 38, max_scale = 18;
    int32 modifier = exprTypmod(value);
    if (getBaseTypeAndTypmod(exprType(value), &modifier) != NUMERICOID)
        return true;
    // A negative scale reads as a large one.
    int32 precision = (modifier - VARHDRSZ) >> 16, scale = (modifier - VARHDRSZ) & 0xffff;
    return modifier >= VARHDRSZ && precision <= max_precision && scale <= max_scale;
}

std::optional<Spread> spread_method(const Aggref *aggregate) {
    if (aggregate->aggfnoid >= FirstGenbkiObjectId || aggregate->aggtype != NUMERICOID)
        return std::nullopt;
    std::string_view name = get_func_name(aggregate->aggfnoid);
    if (!name.starts_with("var") && !name.starts_with("stddev"))
        return std::nullopt;
    return Spread{!name.ends_with("_pop"), name.starts_with("stddev")};
}

/// For the built-in statistics of floats, whose states are the same few sums.
template <class Add>
Node *fold_statistic(const Aggref *aggregate, Add add) {
    List *values = arguments_of(aggregate);
    std::optional<Aggregate> parts =
        aggregate->aggfnoid < FirstGenbkiObjectId && !aggregate->aggorder && !aggregate->aggdistinct
            ? Aggregate::of(aggregate->aggfnoid, values, InvalidOid)
            : std::nullopt;
    Oid transition = parts ? parts->transition : InvalidOid;
    bool takes_pairs = transition == F_FLOAT8_REGR_ACCUM || transition == F_INT8INC_FLOAT8_FLOAT8;
    if (!takes_pairs && transition != F_FLOAT4_ACCUM && transition != F_FLOAT8_ACCUM)
        return nullptr;
    Node *value = takes_pairs ? pg::call(F_POINT_FLOAT8_FLOAT8, POINTOID, values) : pg::nth(values, 0);
    if (aggregate->aggfnoid == F_REGR_COUNT)
        return add(Measure::count(value));
    Accumulation kind = takes_pairs ? Accumulation::Regression : Accumulation::FloatMoments;
    return parts->result(add(Measure{kind, value, InvalidOid, {FLOAT8ARRAYOID}, get_func_name(aggregate->aggfnoid)}),
                         {FLOAT8OID});
}

/// What a measure's accumulator is fed, given its argument.
Node *accumulated(const Measure &measure, Node *value) {
    if (measure.kind == Accumulation::Count && exprType(value) != BOOLOID)
        return pg::when(pg::null_test(value, IS_NOT_NULL), pg::bool_const(true));
    return value;
}

/// The input of a fold: the keys, then each measure's argument. The distinct values that a measure needs come
/// from a fold of their own, as further rows in which all other arguments are null. So do the rows of each side.
Linear fold_input(const Frame &frame, const Linear &rows, List *keys, const pg::Vector<SortGroupClause *> &clauses,
                  const pg::Vector<Measure> &measures) {
    auto arm = [&](const Linear &from, List *own_keys, Node *distinct_argument, Node *distinct_value,
                   const Block *side = nullptr) {
        List *outputs = list_copy(own_keys);
        for (const Measure &measure : measures) {
            bool is_fed = measure.side == side && (measure.distinct ? equal(measure.argument, distinct_argument)
                                                                    : distinct_argument == nullptr);
            Node *value = accumulated(measure, is_fed && distinct_value ? distinct_value : measure.argument);
            outputs = lappend(outputs, is_fed ? value : pg::ColumnType::of(value).null());
        }
        return project(from, outputs);
    };
    Linear input = arm(rows, keys, nullptr, nullptr);
    List *done = NIL;
    for (const Measure &measure : measures) {
        if (int known = list_length(done); !measure.distinct || pg::intern(done, measure.argument) < known)
            continue;
        pg::Vector<SortGroupClause *> with_value = clauses.copy();
        with_value.push_back(measure.distinct);
        Block values = scan_of(fold_stage(frame, rows, lappend(list_copy(keys), measure.argument), with_value, {}));
        input.append(arm({values}, list_copy_head(values.outputs, clauses.size()), measure.argument,
                         pg::nth(values.outputs, clauses.size())));
    }
    pg::Vector<const Block *> sides;
    for (const Measure &measure : measures)
        if (measure.side)
            sides.intern(measure.side);
    for (const Block *side : sides)
        input.append(
            arm({*side}, vars_for(pg::types_of(side->outputs).span().first(clauses.size())), nullptr, nullptr, side));
    return input;
}

} // namespace

Stage *fold_stage(const Frame &frame, const Linear &rows, List *keys, const pg::Vector<SortGroupClause *> &clauses,
                  const pg::Vector<Measure> &measures) {
    pg::Vector<Measure> all = {Measure::count(pg::bool_const(true))};
    all.append(measures);
    Linear input = fold_input(frame, rows, keys, clauses, all);
    pg::Vector<pg::ColumnType> types = types_of(input), columns;
    Fold fold = {.keys = clauses};

    // Measures with the same argument in every block share it, and sum and avg then share an accumulator.
    List *outputs = vars_for(types.span().first(clauses.size())), *arguments = NIL;
    auto accumulator_for = [&](int measure) {
        List *by_block = NIL;
        for (const Block &block : input)
            by_block = lappend(by_block, list_nth(block.outputs, clauses.size() + measure));
        int argument = clauses.size() + pg::intern(arguments, pg::node(by_block));
        if (argument == list_length(outputs))
            outputs = lappend(outputs, column(types, clauses.size() + measure));
        return fold.accumulators.intern({all[measure].kind, argument, all[measure].collation});
    };
    accumulator_for(0);
    for (int key = 0; key < clauses.size(); key++) {
        columns.push_back(types[key]);
        fold.columns.push_back({pg::equal_means_identical(types[key])
                                    ? -1
                                    : fold.accumulators.intern({Accumulation::Sample, key, InvalidOid})});
    }
    for (int measure = 1; measure < all.size(); measure++) {
        columns.push_back(all[measure].type);
        fold.columns.push_back({accumulator_for(measure), all[measure].statistic});
    }

    Stage *stage = frame.add_stage(Stage::Kind::Fold, project(input, outputs), columns);
    stage->fold = fold;
    for (int i = 0; i < columns.size(); i++)
        stage->names[i] = i < clauses.size() ? psprintf("key%d", i + 1) : measures[i - clauses.size()].name;
    return stage;
}

Stage *fold_stage(const Frame &frame, const Linear &rows, const pg::Vector<SortGroupClause *> &clauses,
                  const pg::Vector<Measure> &measures) {
    return fold_stage(frame, rows, vars_for(types_of(rows).span().first(clauses.size())), clauses, measures);
}

Block values_of(const Block &block, int keys, int output) {
    Node *value = pg::nth(block.outputs, output);
    List *conditions = list_copy(block.conditions);
    if (const auto *choice = reinterpret_cast<CaseExpr *>(value);
        IsA(value, CaseExpr) && !choice->arg && list_length(choice->args) == 1 && IsA(choice->defresult, Const) &&
        castNode(Const, choice->defresult)->constisnull) {
        const auto *only = linitial_node(CaseWhen, choice->args);
        conditions = add_conditions(conditions, pg::node(only->expr));
        value = pg::with_collation(pg::node(only->result), choice->casecollid);
    }
    return {block.inputs, lappend(conditions, pg::null_test(value, IS_NOT_NULL)),
            lappend(list_copy_head(block.outputs, keys), value)};
}

Node *fold_aggregate(const Aggref *aggregate, pg::Vector<Measure> &measures) {
    if (aggregate->aggkind != AGGKIND_NORMAL)
        return nullptr;
    const char *name = get_func_name(aggregate->aggfnoid);
    pg::ColumnType type = {aggregate->aggtype, -1, aggregate->aggcollid};
    SortGroupClause *distinct =
        aggregate->aggdistinct ? linitial_node(SortGroupClause, aggregate->aggdistinct) : nullptr;
    Node *value = aggregate->args ? pg::node(linitial_node(TargetEntry, aggregate->args)->expr) : pg::bool_const(true);
    // A fold would have to store an anonymous row.
    if (exprType(value) == RECORDOID && (distinct || aggregate->aggtype == RECORDOID))
        return nullptr;
    auto add = [&](Measure measure) {
        if (aggregate->aggfilter)
            measure.argument = pg::when(pg::node(aggregate->aggfilter), measure.argument);
        measures.push_back(measure);
        return measure.type.var(1, measures.size());
    };

    if (std::optional<Method> extreme = extreme_method(aggregate))
        return add({extreme->kind, value, aggregate->inputcollid, type, name});
    std::optional<Method> sum = sum_method(aggregate->aggfnoid);
    // The order of addition decides how floats round.
    if (sum && !(sum->kind == Accumulation::FloatSum && (aggregate->aggorder || distinct)))
        return add({sum->kind, value, InvalidOid, type, name, sum->statistic, distinct});
    std::optional<Spread> spread = distinct ? std::nullopt : spread_method(aggregate);
    if (!spread)
        return fold_statistic(aggregate, add);
    if (!has_few_digits(value))
        return add({Accumulation::Moments, value, InvalidOid, type, name, spread->statistic()});
    value = as_numeric(value);
    Node *square = pg::call(F_NUMERIC_MUL, NUMERICOID, list_make2(value, value));
    List *arguments = NIL;
    for (const Measure &part : {Measure::count(value), Measure{Accumulation::NumericSum, value, InvalidOid, type, name},
                                Measure{Accumulation::NumericSum, square, InvalidOid, type, name}})
        arguments = lappend(arguments, add(part));
    arguments =
        list_concat(arguments, list_make2(pg::bool_const(spread->is_of_sample), pg::bool_const(spread->is_deviation)));
    return call_private("spread", {INT8OID, NUMERICOID, NUMERICOID, BOOLOID, BOOLOID}, NUMERICOID, arguments);
}

} // namespace trickle::plan
