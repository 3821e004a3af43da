// An input of one row, such as now() or an uncorrelated aggregate, that a block only compares other values with.
// When it changes, only the rows between its old and its new value can.
#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

struct Comparison {
    const OpExpr *test;
    /// The operand that reads the one row, and nothing else.
    int bound_side;
    /// If not zero, the test only stands in for one that can change while the value is within this of the bound.
    double slack = 0;

    Node *bound() const { return pg::nth(test->args, bound_side); }
    Node *value() const { return pg::nth(test->args, 1 - bound_side); }
    /// If the value is an integer that is cast to numeric, as it is beside an average: that integer. Else null.
    Node *integer() const;
    /// The column that the value or that integer is. Else null.
    const Var *column() const;
    /// A value of the bound, moved by the slack in this direction.
    Node *widened(Node *bound, int direction) const;
};

std::optional<Comparison> as_comparison(Node *node, int varno);
/// The test, with a note that it cannot change unless the two floats come within `slack` of each other.
Node *changing_near(Node *test, Node *value, Node *bound, double slack);

/// All the block's uses of the input, which is counted from 0, if it is a threshold.
std::optional<pg::Vector<Comparison>> threshold_comparisons(const Block &block, int input);

} // namespace trickle::plan
