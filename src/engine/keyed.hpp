// The queries of a keyed stage.
#pragma once

#include "engine/joins/bindings.hpp"

namespace trickle::engine {

/// All its rows.
Query *keyed_rows(const plan::Stage &stage, const Bindings &bindings);

/// For the keys in its input's delta: their new rows with weight 1, and their stored rows with weight -1.
Query *keyed_changes(const plan::Stage &stage, const Bindings &bindings);

/// For those keys: the rows that the stage or its input stores. Of a top, the input gives `spare` more than it needs.
Query *stored_for_changed_keys(const plan::Stage &stage, const plan::Stage &holder, const Bindings &bindings,
                               int64 spare);
/// Its rows for these of its input, which may have more columns.
Query *keyed_rows_over(const plan::Stage &stage, Query *input);

} // namespace trickle::engine
