// A function in SQL is a subquery with a name. Put in the place of its call, its tables are sources like any others,
// and what counts is what it does, not how it is labelled.
#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

/// A copy in which that is done wherever it gives the same rows. It locks the relations that the bodies read.
/// `settings` give the custom settings that they read their values.
Query *with_functions_inlined(const Query *query, std::span<const char *const> settings);

/// If all that the function does is return one of its arguments: which, from 1. Else zero.
int returned_argument(FuncExpr *call);

} // namespace trickle::plan
