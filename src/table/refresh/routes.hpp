#pragma once

#include "feed/source.hpp"
#include "plan/circuit.hpp"

namespace trickle::table {

/// For each source, the values that the circuit's conditions ask its rows to have.
pg::Vector<feed::Route> routes_of(const plan::Circuit &circuit);

/// The route with the columns of one of the source's tables.
feed::Route route_in(const feed::Route &route, const plan::Source &source, Oid table);

} // namespace trickle::table
