// Values that are equal and yet not the same, as 1.0 and 1.00 are. A group or a join takes them for one, so a key that
// tells them apart would cut through it.
#pragma once

#include "pg/trees/expressions.hpp"

namespace trickle::plan {

/// Whether equal values of the expression are the same.
bool has_one_form(const Node *value);

/// Whether the key may differ between rows in which each of these parts of it is equal.
bool tells_forms_apart(Node *key, const List *parts);

} // namespace trickle::plan
