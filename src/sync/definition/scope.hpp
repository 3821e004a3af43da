// Which tables a rebuild or a reseed concerns. It copies only those, and the others keep the rows that they have.
#pragma once

#include "sync/definition/generation.hpp"

namespace trickle::sync {

/// The tables that a live generation cannot follow to the present: their mapping changes, they come or go, or their
/// rows change unseen. Those that are stale already are not among them.
pg::Vector<Oid> changed_tables(const Generation &live);

/// Whether it can let these tables stand still for a rebuild, and go on with others.
bool can_go_on_without(const Generation &live, std::span<const Oid> tables);

/// Its targets whose rows are right and will stay so, but for those of the `concerned` tables.
pg::Vector<Target> sound_targets(const Generation &live, std::span<const Oid> concerned);

/// Each target that is like a sound one keeps that one's rows, and the others are to be copied.
void keep_rows(Targets &targets, std::span<const Target> sound);

/// Whether a rebuild has left out a table that the live generation has given up since.
bool lacks_tables(const Generation &staged);

} // namespace trickle::sync
