// Analyzing a stored query again, after its tables or their columns have changed.
#pragma once

#include "pg/trees/nodes.hpp"

namespace trickle::pg {

/// `to` has taken the name that `from` had.
struct Swap {
    Oid from;
    Oid to;
};
using Swaps = std::span<const Swap>;

/// SQL that means the query under any search path. It has no casts but those that the user wrote.
const char *portable_text(const Query *query);
/// Of such a text, with the new relations in the place of the old.
Query *analyze_portable(const char *text, Swaps swaps, std::span<const Oid> parameter_types = {});

/// Whether they differ at most in how they were spelled, and in the aliases of their tables.
bool is_same_query(const Query *a, const Query *b);
/// Whether it has the old one's output names, and but for the swaps its relations.
bool is_successor(const Query *fresh, const Query *old, Swaps swaps);

} // namespace trickle::pg
