#include "plan/stages/aggregate.hpp"

#include "pg/values/values.hpp"
#include "plan/stages/block.hpp"

extern "C" {
#include "catalog/pg_aggregate.h"
#include "parser/parse_agg.h"
}

namespace trickle::plan {

namespace {

Const *initial_state(HeapTuple aggregate, pg::ColumnType type) {
    auto *state = castNode(Const, type.null());
    Datum written = SysCacheGetAttr(AGGFNOID, aggregate, Anum_pg_aggregate_agginitval, &state->constisnull);
    if (!state->constisnull) {
        Oid input, parameter;
        getTypeInputInfo(type.type, &input, &parameter);
        state->constvalue = OidInputFunctionCall(input, TextDatumGetCString(written), parameter, -1);
    }
    return state;
}

Node *call_of(Oid function, pg::ColumnType type, List *arguments, Oid collation) {
    return pg::node(makeFuncExpr(function, type.type, arguments, type.collation, collation, COERCE_EXPLICIT_CALL));
}

} // namespace

std::optional<Aggregate> Aggregate::of(Oid function, List *arguments, Oid collation) {
    HeapTuple row = SearchSysCacheCopy1(AGGFNOID, function);
    const auto &form = pg::form_of<FormData_pg_aggregate>(row);
    auto is_allowed = [](Oid part) { return !OidIsValid(part) || pg::may_execute(part, GetUserId()); };
    if (form.aggkind != AGGKIND_NORMAL ||
        !std::ranges::all_of(std::array{function, form.aggtransfn, form.aggfinalfn, form.aggcombinefn}, is_allowed))
        return std::nullopt;

    pg::Vector<Oid> types;
    List *nulls = NIL;
    for (pg::ColumnType type : pg::types_of(arguments)) {
        types.push_back(type.type);
        nulls = lappend(nulls, type.null());
    }
    Oid state = resolve_aggregate_transtype(function, form.aggtranstype, types.begin(), types.size());
    Oid own_collation = get_typcollation(state);
    return Aggregate{
        form.aggtransfn,
        form.aggfinalfn,
        form.aggcombinefn,
        form.aggserialfn,
        form.aggdeserialfn,
        initial_state(row, {state, -1, OidIsValid(own_collation) && OidIsValid(collation) ? collation : own_collation}),
        nulls,
        form.aggfinalextra,
        collation};
}

bool Aggregate::can_be_called_directly() const {
    // One in C may insist on being called by the executor.
    auto is_in_c = [](Oid part) {
        return part >= FirstGenbkiObjectId &&
               pg::form_of<FormData_pg_proc>(SearchSysCacheCopy1(PROCOID, part)).prolang == ClanguageId;
    };
    return can_store(std::array{pg::ColumnType::of(pg::node(initial))}) && !is_in_c(transition) && !is_in_c(final);
}

Node *Aggregate::transition_call(List *state_and_arguments) const {
    return call_of(transition, pg::ColumnType::of(pg::node(initial)), state_and_arguments, collation);
}

Node *Aggregate::result(Node *state, pg::ColumnType type) const {
    if (!OidIsValid(final))
        return pg::with_collation(state, type.collation);
    return call_of(final, type, lcons(state, final_takes_arguments ? list_copy(arguments) : NIL), collation);
}

} // namespace trickle::plan
