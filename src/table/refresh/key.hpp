// The key of a stream table: the declared one, or else one that its query proves.
#pragma once

#include "plan/circuit.hpp"
#include "table/definition/definition.hpp"

namespace trickle::table {

/// Gives the circuit the key that the table is to have.
void choose_key(const Definition &definition, plan::Circuit &circuit, const plan::Confinement *confinement);

/// The columns, of the circuit's last stage, by which rows of the stream table are found.
pg::Vector<int> locating_columns(const plan::Circuit &circuit);

} // namespace trickle::table
