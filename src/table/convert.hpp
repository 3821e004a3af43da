#pragma once

#include "table/definition.hpp"

namespace trickle::table {

/// Makes a stream table of a materialized view that the current role owns, with the options in `definition`.
void convert(Oid view, const Definition &definition);

} // namespace trickle::table
