// Which indexes on its sources a circuit counts on.
#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

/// CREATE INDEX statements for those that are missing.
pg::Vector<const char *> advised_indexes(const Circuit &circuit);

/// Whether an index, present or advised, leads from a change of another of the block's inputs to this one's rows.
bool is_reached_by_index(const Block &block, int input);

/// Whether one begins with any of the columns.
bool has_index_on(Oid table, const Bitmapset *columns);

} // namespace trickle::plan
