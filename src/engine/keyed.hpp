// The queries of a keyed stage.
#pragma once

#include "engine/joins/bindings.hpp"

namespace trickle::engine {

/// All its rows.
Query *keyed_rows(const plan::Stage &stage, const Bindings &bindings);

/// For the keys in its input's delta: their new rows with weight 1, and their stored rows with weight -1.
Query *keyed_changes(const plan::Stage &stage, const Bindings &bindings);

} // namespace trickle::engine
