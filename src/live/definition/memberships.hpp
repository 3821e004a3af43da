// Conditions that hold a column to the values of a subquery, a function or a list, as in
// tenant IN (SELECT tenant FROM member WHERE …).
#pragma once

#include "pg/trees/nodes.hpp"

namespace trickle::live {

struct Membership {
    /// In every row that meets the condition, this is equal to one of the values.
    Node *operand;
    Oid equality;
    Oid collation;
    /// Which of the operator's arguments the values are.
    int side;
    /// It refers to no other query, and its first column has the values.
    Query *values;
};

/// For one conjunct of a condition.
pg::Vector<Membership> memberships_in(Node *conjunct);

} // namespace trickle::live
