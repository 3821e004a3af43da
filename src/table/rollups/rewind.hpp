// A rollup's query over its sources as they were when some keys froze.
#pragma once

#include "table/rollups/timeline.hpp"

namespace trickle::table {

/// Passes `sink` the query's rows in the range, which has an end. With a timeline, the range has none of its steps
/// inside, and the sources are shown without the changes that came too late for it.
/// `is_careful` is for a second try: it is slow, but evaluates the key only where the query itself does.
void evaluate_range(const Compiled &compiled, const plan::Range &range, const Timeline *timeline, engine::RowSink sink,
                    bool is_careful = false);

} // namespace trickle::table
