// Whether an expression always gives the same value for the same rows.
#pragma once

#include "pg/server.hpp"

namespace trickle::plan {

/// The settings that can change a result. A stream table keeps the values that they had at its creation.
std::span<const char *const> pinned_settings();

/// Names the first thing in the tree whose value can change by itself, given the pinned settings; else null.
const char *mutable_call_in(const void *tree);
const char *volatile_call_in(const void *tree);

/// Calls `visit` with each function that the node itself calls.
bool any_function_of(Node *node, bool (*visit)(Oid function, void *argument), void *argument);

} // namespace trickle::plan
