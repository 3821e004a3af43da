// Which tuning pays depends on how large the sources are and on which of them change, and a fill knows only the first.
#pragma once

#include "table/refresh/finalize.hpp"

namespace trickle::table {

/// After a refresh is finalized, and under its snapshot: now and then chooses the tuning anew, and if that differs,
/// builds the stages again. The table's rows and its cursor stay as they are.
void review_tuning(const Compiled &compiled, State &state, const Finished &refresh);

/// As by a trigger on the stream table. New stages would then be ahead of its rows.
bool has_written_to_sources(const Compiled &compiled, const Finished &refresh);

} // namespace trickle::table
