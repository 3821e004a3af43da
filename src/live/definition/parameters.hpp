// A subscription's parameters are kept as their types print them, so that equal values make one identity, and a value
// such as 'today' is read once.
#pragma once

#include "live/definition/definition.hpp"

namespace trickle::live {

/// A null pointer stands for NULL.
using Parameters = pg::Vector<const char *>;

/// From a JSON array. Call it as the subscriber.
Parameters read_parameters(const Definition &definition, Datum array);

/// A copy of the query with constants in the place of its parameters.
Query *with_parameters(const Definition &definition, const Parameters &parameters);

} // namespace trickle::live
