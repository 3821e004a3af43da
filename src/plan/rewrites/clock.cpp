#include "plan/rewrites/clock.hpp"

#include "plan/rewrites/threshold.hpp"
#include "plan/stages/block.hpp"
#include "plan/stages/calls.hpp"
#include "pg/values/values.hpp"

extern "C" {
#include "parser/scansup.h"
#include "parser/parse_coerce.h"
}

namespace trickle::plan {

namespace {

constexpr double day = SECS_PER_DAY, month = DAYS_PER_MONTH * day, year = MONTHS_PER_YEAR * month;
/// What a time zone can do to a time, and the lengths of months to an interval.
constexpr double zone_slack = 1.2 * day, calendar_slack = 6 * day;

bool is_time(Oid type) {
    return type == DATEOID || type == TIMESTAMPOID || type == TIMESTAMPTZOID;
}

bool is_number(Oid type) {
    return type == INT2OID || type == INT4OID || type == INT8OID || type == NUMERICOID || type == FLOAT4OID ||
           type == FLOAT8OID;
}

/// Times and intervals count in seconds. Null for any other type.
Node *as_number(Node *value) {
    Oid type = getBaseType(exprType(value));
    if (is_number(type))
        return coerce_to_target_type(nullptr, value, exprType(value), FLOAT8OID, -1, COERCION_EXPLICIT,
                                     COERCE_EXPLICIT_CAST, -1);
    return is_time(type) || type == INTERVALOID ? call_private("seconds", {ANYOID}, FLOAT8OID, list_make1(value))
                                                : nullptr;
}

/// An expression is within `slack` of `rate` times the clock plus `rest`, all as as_number() has them.
struct Line {
    double rate;
    Node *rest;
    double slack;

    Line times(double factor) const {
        return {rate * factor,
                factor == 1 ? rest : pg::call(F_FLOAT8MUL, FLOAT8OID, list_make2(rest, pg::float8_const(factor))),
                slack * std::abs(factor)};
    }
    Line plus(const Line &other) const {
        return {rate + other.rate, pg::call(F_FLOAT8PL, FLOAT8OID, list_make2(rest, other.rest)), slack + other.slack};
    }
    Line within(double more) const { return {rate, rest, slack + more}; }
};

class Linearizer {
  public:
    explicit Linearizer(int clock_varno) : varno_(clock_varno) {}

    bool reads_clock(Node *expression) const {
        return pg::any_node(expression,
                            [&](Node *node, int) { return IsA(node, Var) && castNode(Var, node)->varno == varno_; });
    }
    std::optional<Line> of(Node *expression) const;
    /// Of `a + sign * b`.
    std::optional<Line> sum(Node *a, Node *b, double sign) const;

  private:
    std::optional<Line> of_call(std::string_view name, List *operands, Oid type) const;
    std::optional<Line> of_field(Node *field, Node *value) const;

    int varno_;
};

std::optional<Line> Linearizer::sum(Node *a, Node *b, double sign) const {
    std::optional<Line> left = of(a), right = of(b);
    if (!left || !right)
        return std::nullopt;
    Oid left_type = getBaseType(exprType(a)), right_type = getBaseType(exprType(b));
    bool has_zone = left_type == TIMESTAMPTZOID, other_has_zone = right_type == TIMESTAMPTZOID;
    if (is_time(left_type) == is_time(right_type))
        return left->plus(right->times(sign)).within(has_zone != other_has_zone ? zone_slack : 0);
    // A date takes days, and a month in the calendar is longer than one in a comparison.
    Line &span = is_time(left_type) ? *right : *left;
    bool is_interval = left_type == INTERVALOID || right_type == INTERVALOID;
    if (is_interval && span.rate != 0)
        return std::nullopt;
    span =
        is_interval
            ? Line{0,
                   call_private("calendar_seconds", {INTERVALOID}, FLOAT8OID, list_make1(is_time(left_type) ? b : a)),
                   calendar_slack}
            : span.times(day);
    return left->plus(right->times(sign));
}

/// Of extract() and date_part().
std::optional<Line> Linearizer::of_field(Node *field, Node *value) const {
    const Const *unit = constant(field);
    std::optional<Line> line = unit ? of(value) : std::nullopt;
    if (!line)
        return std::nullopt;
    std::string_view name = downcase_identifier(TextDatumGetCString(unit->constvalue),
                                                static_cast<int>(pg::payload(unit->constvalue).size()), false, false);
    Oid function = IsA(value, FuncExpr) ? castNode(FuncExpr, value)->funcid
                   : is_opclause(value) ? get_opcode(castNode(OpExpr, value)->opno)
                                        : InvalidOid;
    bool is_difference = function == F_TIMESTAMP_MI || function == F_TIMESTAMPTZ_MI;
    bool is_age = function == F_AGE_TIMESTAMP_TIMESTAMP || function == F_AGE_TIMESTAMPTZ_TIMESTAMPTZ;
    if (name == "epoch" && (is_difference || is_time(exprType(value))))
        return line;
    if (is_difference ? name == "day" || name == "days" : is_age && (name == "year" || name == "years"))
        return line->times(1 / (is_age ? year : day)).within(1);
    return std::nullopt;
}

std::optional<Line> Linearizer::of_call(std::string_view name, List *operands, Oid type) const {
    Node *first = pg::nth(operands, 0), *last = static_cast<Node *>(llast(operands));
    auto then = [](std::optional<Line> line, double factor, double slack) {
        return line ? std::optional(line->times(factor).within(slack)) : std::nullopt;
    };
    if (list_length(operands) == 1) {
        bool is_cast = name == NameStr(pg::form_of<FormData_pg_type>(SearchSysCacheCopy1(TYPEOID, type)).typname);
        if (is_cast && is_time(type) && is_time(exprType(first)))
            return then(of(first), 1, day + zone_slack);
        bool rounds =
            is_cast || name == "floor" || name == "ceil" || name == "ceiling" || name == "round" || name == "trunc";
        return is_number(type) && is_number(exprType(first)) && type != FLOAT4OID && (rounds || name == "-")
                   ? then(of(first), rounds ? 1 : -1, rounds && !(is_cast && (type == NUMERICOID || type == FLOAT8OID)))
                   : std::nullopt;
    }
    if (list_length(operands) != 2)
        return std::nullopt;
    if (name == "+" || name == "-")
        return then(sum(first, last, name == "+" ? 1 : -1), is_number(type) && exprType(first) == DATEOID ? 1 / day : 1,
                    0);
    if (name == "age")
        return then(sum(first, last, -1), year / (365.2425 * day), calendar_slack);
    if (name == "extract" || name == "date_part")
        return of_field(first, last);
    const Const *factor =
        (name == "*" || name == "/") && is_number(type) && type != FLOAT4OID ? constant(as_number(last)) : nullptr;
    double value = factor ? DatumGetFloat8(factor->constvalue) : 0;
    bool truncates = name == "/" && type != NUMERICOID && type != FLOAT8OID;
    return std::isnormal(value) ? then(of(first), name == "*" ? value : 1 / value, truncates) : std::nullopt;
}

std::optional<Line> Linearizer::of(Node *expression) const {
    check_stack_depth();
    Node *whole = as_number(expression);
    if (whole == nullptr)
        return std::nullopt;
    if (!reads_clock(expression))
        return Line{0, whole, 0};
    expression = pg::strip_relabels(expression);
    if (IsA(expression, Var))
        return Line{1, pg::float8_const(0), 0};
    if (const auto *call = reinterpret_cast<OpExpr *>(expression);
        IsA(expression, OpExpr) && call->opno < FirstGenbkiObjectId)
        return of_call(get_opname(call->opno), call->args, call->opresulttype);
    if (const auto *call = reinterpret_cast<FuncExpr *>(expression);
        IsA(expression, FuncExpr) && call->funcid < FirstGenbkiObjectId)
        return of_call(get_func_name(call->funcid), call->args, call->funcresulttype);
    return std::nullopt;
}

/// Whether a range holds a time, as comparisons with its bounds. Null if the node is no such test.
Node *by_bounds(Node *node, const Linearizer &lines) {
    Oid function = is_opclause(node) ? get_opcode(castNode(OpExpr, node)->opno) : InvalidOid;
    if (function != F_RANGE_CONTAINS_ELEM && function != F_ELEM_CONTAINED_BY_RANGE)
        return nullptr;
    List *operands = castNode(OpExpr, node)->args;
    Node *range = pg::nth(operands, function == F_ELEM_CONTAINED_BY_RANGE),
         *time = pg::nth(operands, function == F_RANGE_CONTAINS_ELEM);
    if (exprType(range) >= FirstGenbkiObjectId || !IsA(time, Var) || !lines.reads_clock(time) ||
        lines.reads_clock(range))
        return nullptr;
    auto of_range = [&](Oid part, Oid type = BOOLOID) { return pg::call(part, type, list_make1(range)); };
    auto is_within = [&](Oid beyond, Oid bound, Oid is_inclusive, Oid is_infinite) {
        Node *end = of_range(bound, exprType(time));
        return pg::any_of(
            list_make2(of_range(is_infinite),
                       pg::when(of_range(is_inclusive), pg::compare(get_negator(beyond), time, end, InvalidOid),
                                pg::compare(beyond, end, time, InvalidOid))));
    };
    const TypeCacheEntry *type = lookup_type_cache(exprType(time), TYPECACHE_LT_OPR | TYPECACHE_GT_OPR);
    return pg::all_of(
        list_make3(negation(of_range(F_ISEMPTY_ANYRANGE)),
                   is_within(type->lt_opr, F_LOWER_ANYRANGE, F_LOWER_INC_ANYRANGE, F_LOWER_INF_ANYRANGE),
                   is_within(type->gt_opr, F_UPPER_ANYRANGE, F_UPPER_INC_ANYRANGE, F_UPPER_INF_ANYRANGE)));
}

/// Says of each comparison that mixes the clock with a row when it changes, where that can be told.
Block with_due_times(const Block &block, int clock) {
    Linearizer lines(clock + 1);
    Node *time = as_number(column(block.inputs[clock].stage->columns, 0));
    auto mark = [&](Node *node) -> Node * {
        if (Node *bounded = by_bounds(node, lines))
            return bounded;
        const auto *test = reinterpret_cast<OpExpr *>(node);
        if (!time || !is_opclause(node) || test->opno >= FirstGenbkiObjectId || !pg::is_comparison(test->opno) ||
            !lines.reads_clock(node) || as_comparison(node, clock + 1) ||
            pg::any_node(node, [](Node *part, int) { return IsA(part, CaseTestExpr) || IsA(part, SubLink); }))
            return nullptr;
        std::optional<Line> line = lines.sum(pg::nth(test->args, 0), pg::nth(test->args, 1), -1);
        if (!line || !std::isnormal(line->rate))
            return nullptr;
        Line due = line->times(-1 / line->rate);
        return changing_near(node, due.rest,
                             substitute(time, list_make1(block.inputs[clock].stage->columns[0].var(clock + 1, 1))),
                             due.slack);
    };
    return {block.inputs, pg::rewrite(block.conditions, mark), pg::rewrite(block.outputs, mark)};
}

/// A stage of the block without its clocks, which also has the values; and the rest of the block over that.
Block split(const Block &block, List *values) {
    auto is_clock = [](const Input &input) {
        return input.stage && input.stage->kind == Stage::Kind::Clock && !input.is_lookup;
    };
    auto reads_clock = [&](const void *tree) {
        return pg::any_node(
            tree, [&](Node *node, int) { return IsA(node, Var) && is_clock(block.input_of(castNode(Var, node))); });
    };
    if (reads_clock(values) ||
        std::ranges::any_of(block.inputs, [&](const Input &input) { return reads_clock(expressions_of(input)); }))
        return block;

    auto *stage = pg::make<Stage>(Stage::Kind::Linear);
    Block inner, outer = {scan_of(stage).inputs};
    pg::Vector<int> varnos;
    for (const Input &input : block.inputs) {
        pg::Vector<Input> &inputs = is_clock(input) ? outer.inputs : inner.inputs;
        inputs.push_back(input);
        varnos.push_back(inputs.size());
    }
    auto renumbered = [&](const Var *var) { return moved(var, varnos[var->varno - 1] - var->varno, 0); };
    auto over_stage = [&](Node *node) -> Node * {
        if (IsA(node, Var) && is_clock(block.input_of(castNode(Var, node))))
            return renumbered(castNode(Var, node));
        return IsA(node, Var) || list_member(values, node)
                   ? pg::ColumnType::of(node).var(1, pg::intern(inner.outputs, node) + 1)
                   : nullptr;
    };
    for (Node *condition : pg::each<Node>(block.conditions))
        if (reads_clock(condition))
            outer.conditions = lappend(outer.conditions, pg::rewrite(condition, over_stage));
        else
            inner.conditions = lappend(inner.conditions, condition);
    outer.outputs = pg::rewrite(block.outputs, over_stage);

    stage->input = {replace_vars(inner, renumbered)};
    stage->columns = pg::types_of(inner.outputs);
    for (int i = 1; i <= stage->columns.size(); i++)
        stage->names.push_back(psprintf("c%d", i));
    return can_store(stage->columns.span()) ? outer : block;
}

} // namespace

void store_compared_values(Stage &stage) {
    for (Block &block : stage.kind == Stage::Kind::Nearest ? Linear() : stage.input) {
        List *values = NIL;
        for (int input = 0; input < block.inputs.size(); input++) {
            if (const Stage *clock = block.inputs[input].stage; !clock || clock->kind != Stage::Kind::Clock)
                continue;
            Block marked = with_due_times(block, input);
            std::optional<pg::Vector<Comparison>> comparisons = threshold_comparisons(marked, input);
            if (!comparisons)
                continue;
            block = marked;
            for (const Comparison &comparison : *comparisons)
                if (has_own_var(comparison.value()) && !IsA(pg::strip_relabels(comparison.value()), Var))
                    pg::intern(values, comparison.value());
        }
        if (values)
            block = split(block, values);
    }
}

} // namespace trickle::plan
