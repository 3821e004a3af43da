// The parts of an aggregate, for stages that store its state.
#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

struct Aggregate {
    Oid transition, final, combine, serialize, deserialize;
    /// It has the state's type, and may be null.
    Const *initial;
    /// Nulls of the arguments' types.
    List *arguments;
    bool final_takes_arguments;
    Oid collation;

    /// Empty for an ordered-set aggregate, and unless the current role may call it and its parts.
    static std::optional<Aggregate> of(Oid function, List *arguments, Oid collation);

    bool has_internal_state() const { return initial->consttype == INTERNALOID; }
    /// Whether a table can hold its state, and its parts work as plain functions.
    bool can_be_called_directly() const;
    /// These take the state first.
    Node *transition_call(List *state_and_arguments) const;
    Node *result(Node *state, pg::ColumnType type) const;
};

} // namespace trickle::plan
