#include "plan/stages/running.hpp"

#include "plan/stages/aggregate.hpp"
#include "plan/stages/calls.hpp"

extern "C" {
#include "parser/parse_coerce.h"
}

namespace trickle::plan {

namespace {

class RunningValues {
  public:
    RunningValues(const WindowCall &call, Window &window) : call_(call), window_(window) {}

    Node *rank();
    Node *aggregate();

  private:
    /// `step(before)` is the column's value in a row, given that in the row before.
    template <class Step>
    Node *add(Node *initial, Step step, bool waits_for_peers = false) {
        Node *own = pg::ColumnType::of(initial).var(running_input, window_.running.size() + 1);
        window_.running.push_back({castNode(Const, initial), step(own), waits_for_peers});
        return own;
    }
    /// The same for a state that takes in only the rows for which `is_taken` holds, as far as the frame goes.
    template <class Step>
    Node *accumulate(Node *initial, List *is_taken, Step step);

    Node *argument() const { return pg::nth(call_.function->args, 0); }
    List *present_arguments() const;
    Node *sum(Node *value, Oid plus);
    Node *transition(const Aggregate &parts);

    const WindowCall &call_;
    Window &window_;
};

Node *plus_one(Node *value) {
    return pg::call(F_INT8PL, INT8OID, list_make2(value, pg::int8_const(1)));
}

/// How many rows before the current one the frame ends, if it begins with the partition.
std::optional<int64> rows_left_out(const WindowClause *clause) {
    constexpr int64 most = 4;
    int options = clause->frameOptions;
    if (!(options & FRAMEOPTION_START_UNBOUNDED_PRECEDING) || (options & FRAMEOPTION_EXCLUSION))
        return std::nullopt;
    if (options & FRAMEOPTION_END_CURRENT_ROW)
        return 0;
    std::optional<int64> offset = (options & FRAMEOPTION_ROWS) && (options & FRAMEOPTION_END_OFFSET_PRECEDING)
                                      ? constant_integer(clause->endOffset)
                                      : std::nullopt;
    return offset && *offset >= 0 && *offset <= most ? offset : std::nullopt;
}

template <class Step>
Node *RunningValues::accumulate(Node *initial, List *is_taken, Step step) {
    if (call_.function->aggfilter)
        is_taken = lcons(call_.function->aggfilter, list_copy(is_taken));
    auto if_taken = [&](Node *before) {
        return is_taken ? pg::when(pg::all_of(is_taken), step(before), before) : step(before);
    };
    Node *state = add(initial, if_taken, call_.function->winagg && !(call_.clause->frameOptions & FRAMEOPTION_ROWS));
    for (int64 left = rows_left_out(call_.clause).value_or(0); left > 0; left--)
        state = add(initial, [&](Node *) { return state; });
    return state;
}

List *RunningValues::present_arguments() const {
    List *tests = NIL;
    for (Node *value : pg::each<Node>(call_.function->args))
        tests = lappend(tests, pg::null_test(value, IS_NOT_NULL));
    return tests;
}

Node *RunningValues::rank() {
    Node *zero = pg::int8_const(0), *starts_group = pg::ColumnType{BOOLOID}.var(place_input, 1);
    switch (call_.function->winfnoid) {
    case F_ROW_NUMBER:
        return add(zero, plus_one);
    case F_DENSE_RANK_:
        return add(zero, [&](Node *before) { return pg::when(starts_group, plus_one(before), before); });
    case F_RANK_:
        if (window_.rank < 0) {
            window_.rank = window_.running.size();
            Node *place = plus_one(pg::ColumnType{INT8OID}.var(place_input, 2));
            add(zero, [&](Node *before) { return pg::when(starts_group, place, before); });
        }
        return pg::ColumnType{INT8OID}.var(running_input, window_.rank + 1);
    default:
        return nullptr;
    }
}

Node *RunningValues::sum(Node *value, Oid plus) {
    pg::ColumnType type = {getBaseType(exprType(value))};
    return accumulate(type.null(), present_arguments(), [&](Node *before) {
        Node *term = coerce_to_common_type(nullptr, value, type.type, "sum");
        return pg::coalesce(pg::call(plus, type.type, list_make2(before, term)), term);
    });
}

Node *RunningValues::transition(const Aggregate &parts) {
    List *arguments = call_.function->args;
    auto call = [&](Node *before) { return parts.transition_call(lcons(before, list_copy(arguments))); };
    if (!func_strict(parts.transition))
        return accumulate(pg::node(parts.initial), NIL, call);
    if (!parts.initial->constisnull)
        return accumulate(pg::node(parts.initial), present_arguments(), call);

    // The first value becomes the state. A user's function may make that null again, and then it stays so.
    Node *first = pg::node(makeRelabelType(pg::expr(argument()), parts.initial->consttype, -1,
                                           parts.initial->constcollid, COERCE_IMPLICIT_CAST));
    Node *has_begun = nullptr;
    if (parts.transition >= FirstGenbkiObjectId) {
        has_begun = pg::ColumnType{BOOLOID}.var(running_input, window_.running.size() + 1);
        accumulate(pg::bool_const(false), present_arguments(), [](Node *) { return pg::bool_const(true); });
    }
    return accumulate(pg::node(parts.initial), present_arguments(), [&](Node *before) {
        return pg::when(has_begun ? has_begun : pg::null_test(before, IS_NOT_NULL), call(before), first);
    });
}

Node *RunningValues::aggregate() {
    const WindowFunc *function = call_.function;
    if (function->winfnoid == F_FIRST_VALUE) {
        Node *has_begun = add(pg::bool_const(false), [](Node *) { return pg::bool_const(true); });
        return accumulate(pg::ColumnType{function->wintype, -1, function->wincollid}.null(),
                          list_make1(negation(has_begun)), [&](Node *) { return argument(); });
    }
    std::optional<Aggregate> parts =
        function->winagg ? Aggregate::of(function->winfnoid, function->args, function->inputcollid) : std::nullopt;
    if (!parts)
        return nullptr;

    // The server's states for these cannot be stored, or are larger than they need be.
    auto count = [&] { return accumulate(pg::int8_const(0), present_arguments(), plus_one); };
    switch (function->winfnoid) {
    case F_SUM_INT8:
    case F_SUM_NUMERIC:
        return sum(as_numeric(argument()), F_NUMERIC_ADD);
    case F_SUM_INTERVAL:
        return sum(argument(), F_INTERVAL_PL);
    case F_AVG_INT2:
    case F_AVG_INT4:
    case F_AVG_INT8:
    case F_AVG_NUMERIC: {
        Node *total = sum(as_numeric(argument()), F_NUMERIC_ADD);
        return pg::call(F_NUMERIC_DIV, NUMERICOID, list_make2(total, as_numeric(count())));
    }
    default:
        return parts->can_be_called_directly()
                   ? parts->result(transition(*parts), pg::ColumnType::of(pg::node(call_.function)))
                   : nullptr;
    }
}

} // namespace

Node *add_running(const WindowCall &call, Window &window) {
    RunningValues builder(call, window);
    Node *rank = builder.rank();
    return rank || !rows_left_out(call.clause) ? rank : builder.aggregate();
}

} // namespace trickle::plan
