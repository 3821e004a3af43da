// What a query's result owes to the definitions of its types.
#pragma once

#include "pg/trees/nodes.hpp"

namespace trickle::plan {

/// The types of a tree's values, with those that they are made of.
pg::Vector<Oid> types_in(const void *tree);

/// Whether a value's text depends only on the value, the pinned settings, and the labels and field names of types,
/// which a fingerprint can cover. That of a regclass does not. For an anonymous row there is no telling here.
bool prints_the_same(Oid type);

/// Whether that text is also read as the very value that it was made from.
bool reads_back_the_same(Oid type);

/// With its overheads, a key of this many bytes still fits in a B-tree entry.
inline constexpr int max_key_bytes = 2000;
/// The most bytes that a value can take. If there is no limit, more than fit in a key.
int max_bytes_of(pg::ColumnType column);

} // namespace trickle::plan
