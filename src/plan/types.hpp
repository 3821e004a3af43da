// What a query's result owes to the definitions of its types.
#pragma once

#include "pg/nodes.hpp"

namespace trickle::plan {

/// The types of a tree's values, with those that they are made of.
pg::Vector<Oid> types_in(const void *tree);

/// Whether a value's text depends only on the value, the pinned settings, and the labels and field names of types,
/// which a fingerprint can cover. That of a regclass does not. For an anonymous row there is no telling here.
bool prints_the_same(Oid type);

} // namespace trickle::plan
