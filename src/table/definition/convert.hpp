#pragma once

#include "table/definition/definition.hpp"

namespace trickle::table {

/// Makes a stream table of a materialized view that the current role owns, with these options.
void convert(Oid view, const Definition &options);

} // namespace trickle::table
