// A physical copy of a database has neither its replication slot nor, from a backup, its unlogged buffers. Losing
// those in place is an error for the owner to see; in a copy it is expected, and the next refresh rebuilds.
#pragma once

#include "table/state.hpp"

namespace trickle::table {

/// Differs in a database made from a template, and after a promotion or a recovery from an archive.
uint64 current_home();

/// Whether the table has moved since its last refresh, and the capture of a source has not come along.
bool has_left_changes_behind(const State &state);

} // namespace trickle::table
