// Window functions whose value follows from that of the row before: ranks, and aggregates from the partition's start.
#pragma once

#include "plan/stages/window.hpp"

namespace trickle::plan {

/// Adds to `window` the running columns that the call needs, and returns its value. Null if it is not of this kind.
/// In that value and in the steps, running column i is column i of input `running_input`.
Node *add_running(const WindowCall &call, Window &window);

inline constexpr int running_input = 2;
/// Its columns are a boolean that says whether the row starts a group of peers, and the number of rows before it.
inline constexpr int place_input = 3;

} // namespace trickle::plan
