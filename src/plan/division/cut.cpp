#include "plan/division/cut.hpp"

#include "pg/fence.hpp"
#include "pg/trees/formula.hpp"
#include <numeric>

namespace trickle::plan {

namespace {

// Built-in functions that never fall as one argument rises, by what they need of the others.
// clang-format off
constexpr std::string_view rising_in_any[] = {
    "date", "timestamp", "timestamptz", "int4", "int8", "numeric", "float8", "floor", "to_timestamp", "timezone",
    "date_trunc", "date_pli", "int4pl", "int8pl", "int84pl"};
constexpr std::string_view rising_in_first[] = {
    "date_mii", "int4mi", "int8mi", "int84mi", "date_pl_interval", "date_mi_interval", "timestamp_pl_interval",
    "timestamp_mi_interval", "timestamptz_pl_interval", "timestamptz_mi_interval"};
constexpr std::string_view rising_if_positive[] = {
    "int4div", "int8div", "int84div", "numeric_div", "float8div", "int4mul", "int8mul", "int84mul", "numeric_mul",
    "float8mul"};
// clang-format on

/// `last` is the call's last argument, and `first` its first, if they are constants.
bool rises_in(std::string_view function, int place, const Const *first, const Const *last) {
    auto is_in = [&](std::span<const std::string_view> names) { return std::ranges::count(names, function) > 0; };
    auto text_of = [](const Const *value) {
        Oid output;
        bool is_long;
        getTypeOutputInfo(value->consttype, &output, &is_long);
        return std::string_view(OidOutputFunctionCall(output, value->constvalue));
    };
    if (function == "date_bin")
        return place == 1;
    if (function == "extract" || function == "date_part")
        return first && (text_of(first) == "epoch" || text_of(first) == "year");
    if (is_in(rising_if_positive))
        return last && !text_of(last).starts_with('-');
    // A month after the 30th of January can be later than a month after the 31st.
    if (is_in(rising_in_first))
        return last && (last->consttype != INTERVALOID || DatumGetIntervalP(last->constvalue)->month == 0);
    return is_in(rising_in_any);
}

/// The values of a type that is an integer inside, as far as any key can be computed from them.
std::optional<std::pair<int64, int64>> domain_of(Oid type) {
    constexpr int64 days = 100 * 365;
    switch (type) {
    case DATEOID:
        return std::pair(-days, days);
    case TIMESTAMPOID:
    case TIMESTAMPTZOID:
        return std::pair(-days * USECS_PER_DAY, days * USECS_PER_DAY);
    case INT4OID:
        return std::pair<int64, int64>(INT32_MIN / 2, INT32_MAX / 2);
    case INT8OID:
        return std::pair(INT64_MIN / 4, INT64_MAX / 4);
    default:
        return std::nullopt;
    }
}

} // namespace

const Var *rising_column(Node *expression) {
    check_stack_depth();
    if (IsA(expression, Var))
        return castNode(Var, expression);
    if (!IsA(expression, FuncExpr) && !IsA(expression, OpExpr))
        return nullptr;
    bool is_call = IsA(expression, FuncExpr);
    Oid function = is_call ? castNode(FuncExpr, expression)->funcid : get_opcode(castNode(OpExpr, expression)->opno);
    std::span<Node *> arguments =
        pg::each<Node>(is_call ? castNode(FuncExpr, expression)->args : castNode(OpExpr, expression)->args);
    auto constant = [](Node *value) {
        return IsA(value, Const) && !castNode(Const, value)->constisnull ? castNode(Const, value) : nullptr;
    };
    auto varying = std::ranges::find_if(arguments, contain_var_clause);
    return function < FirstGenbkiObjectId && std::ranges::count_if(arguments, contain_var_clause) == 1 &&
                   rises_in(get_func_name(function), static_cast<int>(varying - arguments.begin()),
                            constant(arguments.front()), constant(arguments.back()))
               ? rising_column(*varying)
               : nullptr;
}

Scale::Scale(pg::ColumnType type)
    : type_{type.type, -1, type.collation},
      known_(lookup_type_cache(type.type, TYPECACHE_BTREE_OPFAMILY | TYPECACHE_CMP_PROC_FINFO)) {}

bool Scale::is_before(const Cut &a, const Cut &b) const {
    if (!a.value || !b.value)
        return b.value.has_value();
    int order = DatumGetInt32(FunctionCall2Coll(&known_->cmp_proc_finfo, type_.collation, *a.value, *b.value));
    return order != 0 ? order < 0 : a.is_past < b.is_past;
}

Cut Scale::copy(const Cut &cut) const {
    return cut.value ? Cut{datumCopy(*cut.value, known_->typbyval, known_->typlen), cut.is_past} : cut;
}

Node *Scale::comparison(Node *key, int16 strategy, Datum value) const {
    Const *bound = makeConst(type_.type, -1, type_.collation, known_->typlen,
                             datumCopy(value, known_->typbyval, known_->typlen), false, known_->typbyval);
    return pg::compare(get_opfamily_member(known_->btree_opf, known_->btree_opintype, known_->btree_opintype, strategy),
                       pg::copy(key), pg::node(bound), type_.collation);
}

Node *Scale::condition(Node *key, const Range &range) const {
    const auto &[from, to] = range;
    Node *lower =
        from.value ? comparison(key, from.is_past ? BTGreaterStrategyNumber : BTGreaterEqualStrategyNumber, *from.value)
                   : nullptr;
    if (!to)
        return lower ? pg::any_of(list_make2(lower, pg::null_test(pg::copy(key), IS_NULL))) : pg::bool_const(true);
    if (!to->value)
        return pg::bool_const(false);
    Node *upper = comparison(key, to->is_past ? BTLessEqualStrategyNumber : BTLessStrategyNumber, *to->value);
    return lower ? pg::all_of(list_make2(lower, upper)) : upper;
}

/// It bisects, and so needs no inverse of any function.
std::optional<Range> Scale::range_of_column(Node *key, const Var *column, const Range &range) const {
    pg::ColumnType type{column->vartype};
    std::optional<std::pair<int64, int64>> domain = domain_of(type.type);
    if (!domain)
        return std::nullopt;
    pg::Formula key_at(pg::rewrite(key, [&](Node *node) { return IsA(node, Var) ? type.var(1, 1) : nullptr; }),
                       {&type, 1});
    auto edge = [&](const Cut &cut, int outward) -> std::optional<Cut> {
        auto is_under = [&](int64 value) { return is_below(key_at(Int64GetDatum(value)).value_or(0), cut); };
        auto [low, high] = *domain;
        if (!cut.value || !key_at(Int64GetDatum(low)) || !is_under(low) || is_under(high))
            return std::nullopt;
        while (high - low > 1)
            (is_under(std::midpoint(low, high)) ? low : high) = std::midpoint(low, high);
        // Where clocks were put back, local time passes the cut twice.
        constexpr int64 quarter_hour = 15 * USECS_PER_MINUTE;
        int64 found = high;
        for (int64 shift = quarter_hour; type.type == TIMESTAMPTZOID && shift <= USECS_PER_DAY; shift += quarter_hour)
            if (outward < 0 ? !is_under(high - shift) : is_under(low + shift))
                found = high + outward * shift;
        return Cut{Int64GetDatum(found)};
    };
    Range implied = {edge(range.from, -1).value_or(Cut{}), range.to ? edge(*range.to, 1) : std::nullopt};
    return implied.from.value || implied.to ? std::optional(implied) : std::nullopt;
}

List *Scale::conditions(Node *key, const Range &range) const {
    List *all = list_make1(condition(key, range));
    if (IsA(key, Var) || IsInParallelMode())
        return all;
    pg::attempt_on_data([&] {
        Node *plain = eval_const_expressions(nullptr, key);
        const Var *column = rising_column(plain);
        if (std::optional<Range> implied = column ? range_of_column(plain, column, range) : std::nullopt)
            all = lappend(all, Scale({column->vartype}).condition(pg::node(pg::copy(column)), *implied));
    });
    return all;
}

} // namespace trickle::plan
