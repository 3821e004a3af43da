#include "engine/aggregates/transition.hpp"

namespace trickle::engine {

namespace {

enum Mark { unset_mark, null_mark, value_mark };

/// Null for no function. The expression lets a polymorphic one know its types.
FunctionCallInfo prepare(Oid function, pg::ColumnType result, List *arguments, Oid collation, WindowAggState *caller) {
    if (!OidIsValid(function))
        return nullptr;
    auto *info = pg::make<FmgrInfo>();
    fmgr_info(function, info);
    fmgr_info_set_expr(
        pg::node(makeFuncExpr(function, result.type, arguments, result.collation, collation, COERCE_EXPLICIT_CALL)),
        info);
    auto *call = static_cast<FunctionCallInfo>(palloc0(SizeForFunctionCallInfo(list_length(arguments))));
    InitFunctionCallInfoData(*call, info, list_length(arguments), collation, pg::node(caller), nullptr);
    for (int i = 0; i < call->nargs; i++)
        call->args[i].isnull = true;
    return call;
}

bool has_null_argument(FunctionCallInfo call, int first) {
    return std::any_of(call->args + first, call->args + call->nargs,
                       [](NullableDatum argument) { return argument.isnull; });
}

} // namespace

Transition::Transition(const plan::Aggregate &parts, const pg::Vector<int> &arguments, pg::ColumnType result)
    : parts_(parts), arguments_(arguments), caller_(makeNode(WindowAggState)),
      scratch_(pg::make_context("trickle transition")) {
    pg::ColumnType state = pg::ColumnType::of(pg::node(parts.initial)), bytes = {BYTEAOID};
    auto of = [&](Oid function, pg::ColumnType type, List *values) {
        return prepare(function, type, values, parts.collation, caller_);
    };
    transition_ = of(parts.transition, state, lcons(state.null(), list_copy(parts.arguments)));
    combine_ = of(parts.combine, state, list_make2(state.null(), state.null()));
    final_ =
        of(parts.final, result, lcons(state.null(), parts.final_takes_arguments ? list_copy(parts.arguments) : NIL));
    serialize_ = of(parts.serialize, bytes, list_make1(state.null()));
    deserialize_ = of(parts.deserialize, state, list_make2(bytes.null(), state.null()));

    // Each part starts from the initial state, so that must count for nothing.
    can_combine_ = combine_ != nullptr;
    if (can_combine_ && !parts.initial->constisnull) {
        State twice = start();
        combine(twice, start());
        can_combine_ = !twice.is_null && datum_image_eq(twice.value, parts.initial->constvalue,
                                                        parts.initial->constbyval, parts.initial->constlen);
    }
}

Transition::State Transition::start() const {
    const Const *initial = parts_.initial;
    return {initial->constisnull ? 0 : datumCopy(initial->constvalue, initial->constbyval, initial->constlen),
            initial->constisnull, initial->constisnull, CurrentMemoryContext};
}

Datum Transition::invoke(FunctionCallInfo call, MemoryContext state_context) {
    CHECK_FOR_INTERRUPTS();
    caller_->curaggcontext = state_context;
    call->isnull = false;
    return FunctionCallInvoke(call);
}

void Transition::advance(State &state, FunctionCallInfo call) {
    const Const *type = parts_.initial;
    bool is_strict = call->flinfo->fn_strict;
    if (is_strict && (has_null_argument(call, 1) || (state.is_null && !state.is_unset)))
        return;
    call->args[0] = {state.value, state.is_null};
    bool takes_first = is_strict && state.is_unset;
    Datum next =
        takes_first ? call->args[1].value : pg::in_context(scratch_, [&] { return invoke(call, state.context); });
    bool is_null = !takes_first && call->isnull;

    if (!type->constbyval && (is_null || state.is_null || next != state.value)) {
        bool is_in_place = is_null || (DatumIsReadWriteExpandedObject(next, false, type->constlen) &&
                                       MemoryContextGetParent(DatumGetEOHP(next)->eoh_context) == state.context);
        if (!is_in_place)
            next = pg::in_context(state.context, [&] { return datumCopy(next, false, type->constlen); });
        if (DatumIsReadWriteExpandedObject(state.value, state.is_null, type->constlen))
            DeleteExpandedObject(state.value);
        else if (!state.is_null)
            pfree(DatumGetPointer(state.value));
    }
    state = {next, is_null, false, state.context};
    MemoryContextReset(scratch_);
}

void Transition::feed(State &state, Row row, int64 times) {
    constexpr int64 few = 16;
    if (can_combine_ && times > few) {
        State half = start();
        feed(half, row, times / 2);
        combine(state, copy(half));
        combine(state, half);
        times %= 2;
    }
    for (; times > 0; times--) {
        for (int i = 0; i < arguments_.size(); i++)
            transition_->args[i + 1] = {row.values[arguments_[i]], row.nulls[arguments_[i]]};
        advance(state, transition_);
    }
}

void Transition::combine(State &state, const State &other) {
    if (other.is_unset)
        return;
    // A strict function would pass over the null, and a strict transition would have kept it.
    if (other.is_null && transition_->flinfo->fn_strict) {
        state = {0, true, false, state.context};
        return;
    }
    combine_->args[1] = {other.value, other.is_null};
    advance(state, combine_);
}

Transition::State Transition::copy(const State &state) {
    StateWriter bytes;
    write(state, bytes);
    StateReader again(pg::payload(bytes.finish()));
    return read(again);
}

void Transition::write(const State &state, StateWriter &bytes) {
    bytes.number(state.is_unset ? unset_mark : state.is_null ? null_mark : value_mark);
    if (state.is_null)
        return;
    if (Datum scratch; !parts_.has_internal_state()) {
        bytes.bytes(
            pg::image(state.value, static_cast<int16>(parts_.initial->constlen), parts_.initial->constbyval, scratch));
        return;
    }
    serialize_->args[0] = {state.value, false};
    Datum serialized = invoke(serialize_, state.context);
    bytes.bytes(serialize_->isnull ? "" : pg::payload(serialized));
}

Transition::State Transition::read(StateReader &bytes) {
    if (int64 mark = bytes.number(); mark != value_mark)
        return {0, true, mark == unset_mark, CurrentMemoryContext};
    if (!parts_.has_internal_state())
        return {pg::from_image(bytes.bytes(), static_cast<int16>(parts_.initial->constlen), parts_.initial->constbyval),
                false, false, CurrentMemoryContext};
    deserialize_->args[0] = {pg::varlena_datum(bytes.bytes()), false};
    deserialize_->args[1] = {0, false};
    Datum value = invoke(deserialize_, CurrentMemoryContext);
    return {value, deserialize_->isnull, false, CurrentMemoryContext};
}

pg::NullableValue Transition::finish(State &state) {
    if (final_ == nullptr)
        return state.is_null ? std::nullopt : pg::NullableValue(state.value);
    final_->args[0] = {MakeExpandedObjectReadOnly(state.value, state.is_null, parts_.initial->constlen), state.is_null};
    if (final_->flinfo->fn_strict && has_null_argument(final_, 0))
        return std::nullopt;
    Datum value = invoke(final_, state.context);
    return final_->isnull ? std::nullopt : pg::NullableValue(value);
}

} // namespace trickle::engine
