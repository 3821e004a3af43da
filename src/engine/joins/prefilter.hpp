#pragma once

#include "engine/evaluator.hpp"

namespace trickle::engine {

/// Tests the changed rows of a source with plan::prefilter_for().
class Prefilter {
  public:
    /// Lets everything through.
    Prefilter() = default;
    Prefilter(Program &program, int source, const RowShape &shape);

    bool is_active() const { return test_ != nullptr; }
    bool passes(Row row) const;

  private:
    ExprState *test_ = nullptr;
    ExprContext *context_ = nullptr;
};

} // namespace trickle::engine
