// When the clock alone will next change a circuit's rows.
#pragma once

#include "engine/evaluator.hpp"

namespace trickle::engine {

/// For a program whose stages are up to date at `now`: a time up to which they stay so unless a source changes.
/// It looks ten minutes ahead, second by second, since an expression of the time can do anything in between.
TimestampTz next_due_time(const Program &program, TimestampTz now);

} // namespace trickle::engine
