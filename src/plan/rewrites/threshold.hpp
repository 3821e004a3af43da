// An input of one row, such as now() or an uncorrelated aggregate, that a block only compares other values with.
// When it changes, only the rows between its old and its new value can.
#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

struct Comparison {
    const OpExpr *test;
    /// The operand that reads the one row, and nothing else.
    int bound_side;

    Node *bound() const { return pg::nth(test->args, bound_side); }
    Node *value() const { return pg::nth(test->args, 1 - bound_side); }
    /// If the value is an integer that is cast to numeric, as it is beside an average: that integer. Else null.
    Node *integer() const;
};

/// All the block's uses of the input, which is counted from 0, if it is a threshold.
std::optional<pg::Vector<Comparison>> threshold_comparisons(const Block &block, int input);

} // namespace trickle::plan
