// trickle_store.accumulate(): accumulators as an aggregate, so that the server does the grouping, with its own
// equality, spilling and parallel workers.
#include "engine/aggregates/accumulator.hpp"

using namespace trickle;
using engine::Accumulator;
using engine::AccumulatorType;

namespace {

MemoryContext group_context(FunctionCallInfo fcinfo) {
    MemoryContext context;
    if (!AggCheckCallContext(fcinfo, &context))
        elog(ERROR, "aggregate support function called outside an aggregate");
    return context;
}

Accumulator *accumulator_argument(FunctionCallInfo fcinfo, int number) {
    return PG_ARGISNULL(number) ? nullptr : reinterpret_cast<Accumulator *>(PG_GETARG_POINTER(number));
}

/// A call site sees only one type, so it is worked out once.
template <class Describe>
const AccumulatorType &call_type(FunctionCallInfo fcinfo, Describe describe) {
    FmgrInfo *function = fcinfo->flinfo;
    if (function->fn_extra == nullptr)
        function->fn_extra = pg::in_context(function->fn_mcxt, [&] { return pg::make<AccumulatorType>(describe()); });
    return *static_cast<AccumulatorType *>(function->fn_extra);
}

} // namespace

TRICKLE_ROW_FUNCTION(trickle_accumulate_step) {
    Accumulator *state = accumulator_argument(fcinfo, 0);
    if (PG_ARGISNULL(1) || PG_ARGISNULL(2) || PG_ARGISNULL(3)) {
        fcinfo->isnull = state == nullptr;
        PG_RETURN_POINTER(state);
    }
    if (state == nullptr) {
        const AccumulatorType &type = call_type(fcinfo, [&] {
            return AccumulatorType::of(static_cast<plan::Accumulation>(PG_GETARG_INT32(1)),
                                       get_fn_expr_argtype(fcinfo->flinfo, 3), PG_GET_COLLATION());
        });
        state = Accumulator::create(type, group_context(fcinfo));
    }
    state->add(PG_GETARG_DATUM(3), PG_GETARG_INT64(2));
    PG_RETURN_POINTER(state);
}

TRICKLE_ROW_FUNCTION(trickle_accumulate_final) {
    engine::StateWriter bytes;
    accumulator_argument(fcinfo, 0)->write(bytes);
    return bytes.finish();
}

TRICKLE_ROW_FUNCTION(trickle_accumulate_send) {
    const Accumulator *state = accumulator_argument(fcinfo, 0);
    engine::StateWriter bytes;
    bytes.number(static_cast<int32>(state->type().kind));
    bytes.number(state->type().type);
    bytes.number(state->type().collation);
    state->write(bytes);
    return bytes.finish();
}

/// What the combining step receives is still the bytes: it absorbs them as they are.
TRICKLE_ROW_FUNCTION(trickle_accumulate_receive) {
    return pg::varlena_datum(pg::payload(PG_GETARG_DATUM(0)));
}

TRICKLE_ROW_FUNCTION(trickle_accumulate_combine) {
    Accumulator *state = accumulator_argument(fcinfo, 0);
    if (!PG_ARGISNULL(1)) {
        engine::StateReader bytes(pg::payload(PG_GETARG_DATUM(1)));
        auto kind = static_cast<plan::Accumulation>(bytes.number());
        auto type = static_cast<Oid>(bytes.number());
        auto collation = static_cast<Oid>(bytes.number());
        if (state == nullptr)
            state = Accumulator::create(call_type(fcinfo, [&] { return AccumulatorType::of(kind, type, collation); }),
                                        group_context(fcinfo));
        state->absorb(bytes);
    }
    fcinfo->isnull = state == nullptr;
    PG_RETURN_POINTER(state);
}
