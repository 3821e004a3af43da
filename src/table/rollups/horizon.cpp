#include "table/rollups/horizon.hpp"

#include "pg/ddl/ddl.hpp"
#include "pg/session/settings.hpp"
#include "pg/trees/queries.hpp"
#include "plan/dependencies/purity.hpp"
#include "plan/rewrites/settle.hpp"

extern "C" {
#include "parser/parse_coerce.h"
#include "parser/parse_collate.h"
#include "parser/parse_expr.h"
#include "parser/parser.h"
#include "utils/ruleutils.h"
}

namespace trickle::table {

namespace {

constexpr pg::ColumnType clock_type{TIMESTAMPTZOID};

[[noreturn]] void refuse_horizon(const char *text, const char *reason) {
    ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("rows cannot be frozen by the condition: %s", text),
            errdetail("%s", reason),
            errhint("Compare a column with a bound that the clock only raises, as in day < current_date - 7."));
    pg_unreachable();
}

Node *cast_to(Node *value, Oid type, int32 typmod = -1) {
    return coerce_to_target_type(nullptr, value, exprType(value), type, typmod, COERCION_EXPLICIT, COERCE_EXPLICIT_CAST,
                                 -1);
}

/// As an expression of a row whose one column is the time.
Node *of_time(Node *bound) {
    return pg::rewrite(bound, [](Node *node) {
        return plan::reads_clock(node) ? cast_to(clock_type.var(1, 1), exprType(node), exprTypmod(node)) : nullptr;
    });
}

Node *nearest_key(const Horizon &horizon, Node *floor) {
    Node *value = cast_to(of_time(horizon.bound), exprType(horizon.key));
    return floor ? pg::rewrite(floor, [&](Node *node) { return IsA(node, Var) ? value : nullptr; }) : value;
}

Oid operator_for(const Horizon &horizon) {
    TypeCacheEntry *key = lookup_type_cache(exprType(horizon.key), TYPECACHE_BTREE_OPFAMILY);
    Oid bound = lookup_type_cache(exprType(horizon.bound), TYPECACHE_BTREE_OPFAMILY)->btree_opintype;
    return get_opfamily_member(key->btree_opf, key->btree_opintype, bound, horizon.strategy);
}

/// It looks at ever longer steps from a day that is far from the end of a month, and from a change of summer time.
/// A small step back there does no harm, since a boundary is never lowered.
bool only_rises(const Horizon &horizon) {
    constexpr TimestampTz start = (20 * 365 + 10) * USECS_PER_DAY, end = start + 5 * 365 * USECS_PER_DAY;
    Boundary boundary(horizon);
    plan::Cut last = boundary.at(start);
    for (int64 step = USECS_PER_SEC; start + step < end; step += step / 3)
        if (plan::Cut next = boundary.at(start + step); horizon.scale().is_before(next, std::exchange(last, next)))
            return false;
    return true;
}

bool has_literal_moment(std::string_view text) {
    for (std::size_t open; (open = text.find('\'')) != text.npos;) {
        std::size_t close = text.find('\'', open + 1);
        if (plan::names_a_moment(text.substr(open, close - open)))
            return true;
        text.remove_prefix(std::min(close, text.size() - 1) + 1);
    }
    return false;
}

} // namespace

NamedColumns NamedColumns::of(Oid table) {
    NamedColumns columns;
    for (Form_pg_attribute column : pg::live_columns(table)) {
        columns.names.push_back(NameStr(column->attname));
        columns.types.push_back(pg::ColumnType::of(column));
    }
    return columns;
}

NamedColumns NamedColumns::of(Oid table, const Query *query) {
    NamedColumns columns = {of(table).names, pg::types_of(pg::outputs_of(query))};
    if (columns.names.size() != columns.types.size()) {
        columns.names = {};
        for (const TargetEntry *output : pg::each<TargetEntry>(query->targetList).first(columns.types.size()))
            columns.names.push_back(output->resname);
    }
    return columns;
}

Node *parse_condition(const char *text, const NamedColumns &columns) {
    // Positions are in the condition, and not in the statement that gave it.
    ErrorContextCallback place = {error_context_stack,
                                  [](void *source) {
                                      if (int position = geterrposition(); position > 0) {
                                          errposition(0);
                                          internalerrposition(position);
                                          internalerrquery(static_cast<const char *>(source));
                                      }
                                  },
                                  const_cast<char *>(text)};
    error_context_stack = &place;
    auto *select = castNode(SelectStmt, linitial_node(RawStmt, raw_parser(text, RAW_PARSE_PLPGSQL_EXPR))->stmt);
    SelectStmt *bare = makeNode(SelectStmt);
    bare->targetList = list_copy_head(select->targetList, 1);
    if (bare->targetList == NIL || !equal(select, bare))
        ereport(ERROR, errcode(ERRCODE_SYNTAX_ERROR), errmsg("a condition must be one expression"),
                errhint("Write it as after WHERE, such as day < current_date - 7."));

    Query *row = pg::make_select();
    for (int i = 0; i < columns.names.size(); i++)
        pg::add_output(row, columns.types[i].null())->resname = pstrdup(columns.names[i]);
    ParseState *state = make_parsestate(nullptr);
    state->p_sourcetext = text;
    // With no name, since the table's can change.
    addNSItemToQuery(state, addRangeTableEntryForSubquery(state, row, makeAlias("*row*", NIL), false, true), false,
                     false, true);
    Node *condition = coerce_to_boolean(
        state, transformExpr(state, linitial_node(ResTarget, select->targetList)->val, EXPR_KIND_WHERE), "a condition");
    assign_expr_collations(state, condition);
    error_context_stack = place.previous;
    if (state->p_hasSubLinks)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("cannot use a subquery in this condition"),
                errhint("Use only the table's columns, constants and the clock, as in day < current_date - 7."));
    return condition;
}

const char *expression_text(Node *expression, Oid table) {
    pg::Vector<Form_pg_attribute> columns = pg::live_columns(table);
    Node *stored = pg::rewrite(expression, [&](Node *node) {
        return IsA(node, Var) ? pg::ColumnType::of(node).var(1, columns[castNode(Var, node)->varattno - 1]->attnum)
                              : nullptr;
    });
    return deparse_expression(stored, deparse_context_for(get_rel_name(table), table), false, false);
}

const char *with_column_renamed(const char *condition, Oid table, const char *from, const char *to) {
    NamedColumns columns = NamedColumns::of(table);
    pg::Vector<int> places;
    pg::each_node(parse_condition(condition, columns), [&](Node *node, int) {
        if (IsA(node, Var) && strcmp(columns.names[castNode(Var, node)->varattno - 1], from) == 0)
            places.push_back(castNode(Var, node)->location);
    });
    places.sort_distinct();
    StringInfo text = makeStringInfo();
    int done = 0;
    for (int place : places) {
        appendStringInfo(text, "%.*s%s", place - done, condition + done, quote_identifier(to));
        int quotes =
            condition[place] == '"' ? 2 + static_cast<int>(std::ranges::count(std::string_view(from), '"')) : 0;
        done = place + static_cast<int>(strlen(from)) + quotes;
    }
    appendStringInfoString(text, condition + done);
    return text->data;
}

std::optional<Horizon> Horizon::in(Node *condition) {
    const auto *test = reinterpret_cast<OpExpr *>(condition);
    if (!IsA(condition, OpExpr) || list_length(test->args) != 2)
        return std::nullopt;
    Node *key = pg::nth(test->args, 0), *bound = pg::nth(test->args, 1);
    bool is_mirrored = contain_var_clause(bound);
    if (is_mirrored)
        std::swap(key, bound);
    Oid family = lookup_type_cache(exprType(key), TYPECACHE_BTREE_OPFAMILY)->btree_opf;
    int strategy = OidIsValid(family) ? get_op_opfamily_strategy(test->opno, family) : 0;
    if (strategy == 0 || !contain_var_clause(key) || contain_var_clause(bound) || !cast_to(bound, exprType(key)) ||
        plan::mutable_call_besides_clock_in(plan::with_calls_settled(bound)))
        return std::nullopt;
    return Horizon{pg::with_collation(key, test->inputcollid), bound,
                   static_cast<int16>(is_mirrored ? BTCommuteStrategyNumber(strategy) : strategy)};
}

Horizon parse_horizon(const char *text, const NamedColumns &columns) {
    Node *condition = parse_condition(text, columns);
    if (const char *call = plan::mutable_call_besides_clock_in(plan::with_calls_settled(condition)))
        refuse_horizon(text, psprintf("It rests on %s, so it could turn false again.", call));
    if (has_literal_moment(text))
        refuse_horizon(text, "A word such as 'today' is read once. Write now() or current_date.");
    std::optional<Horizon> horizon = Horizon::in(condition);
    if (!horizon || plan::mutable_call_in(plan::with_calls_settled(horizon->key)))
        refuse_horizon(text, "It must be one comparison, with the columns on one side and the clock on the other.");
    if (horizon->strategy > BTLessEqualStrategyNumber)
        refuse_horizon(text, "The frozen rows must be those below the bound, with < or <=.");
    if (!only_rises(*horizon))
        refuse_horizon(text, "Its bound falls at times, so it could turn false again.");
    return *horizon;
}

Boundary::Boundary(const Horizon &horizon, Node *floor)
    : Boundary(horizon, of_time(horizon.bound), nearest_key(horizon, floor)) {}

/// No key is between the bound and the nearest one, so the test of that one settles all.
Boundary::Boundary(const Horizon &horizon, Node *bound, Node *nearest)
    : scale_(horizon.scale()), nearest_(nearest, {&clock_type, 1}),
      is_past_(pg::compare(operator_for(horizon), nearest, bound, scale_.type().collation), {&clock_type, 1}) {}

plan::Cut Boundary::at(TimestampTz time) const {
    pg::NullableValue value = nearest_(TimestampTzGetDatum(time));
    if (!value)
        ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED), errmsg("the bound in the condition is null"),
                errhint("Give it a value, as in day < current_date - 7."));
    return scale_.copy({value, DatumGetBool(is_past_(TimestampTzGetDatum(time)).value_or(0))});
}

const char *portable_value(Datum value, Oid type) {
    int settings_level = NewGUCNestLevel();
    pg::set_locally("DateStyle", "ISO");
    pg::set_locally("IntervalStyle", "iso_8601");
    pg::set_locally("extra_float_digits", "3");
    Oid output;
    bool is_long;
    getTypeOutputInfo(type, &output, &is_long);
    const char *text = OidOutputFunctionCall(output, value);
    AtEOXact_GUC(false, settings_level);
    return text;
}

} // namespace trickle::table
