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

    /// Runs it under the active snapshot, with these custom settings. Empty if it looks dear, fails, or gives more
    /// values than `most`.
    std::optional<pg::Vector<Datum>> evaluate(std::span<const char *const> settings, int most) const;
    /// The same, as the equality hashes them.
    std::optional<pg::Vector<uint32>> hashes(std::span<const char *const> settings, int most) const;
};

/// For one conjunct of a condition.
pg::Vector<Membership> memberships_in(Node *conjunct);

/// The server tests a policy's subquery on each row of the table. This adds the condition that the column is among the
/// values which the subquery gives under the active snapshot, so that an index can find the rows.
void list_memberships(Query *query, std::span<const char *const> settings);

} // namespace trickle::live
