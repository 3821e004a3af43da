// The values of a membership, as its subquery gives them under the active snapshot and with these custom settings.
#pragma once

#include "live/definition/memberships.hpp"

namespace trickle::live {

/// As the equality hashes them. Empty if the subquery looks dear, fails, or gives more values than `most`.
std::optional<pg::Vector<uint32>> hashes_of(const Membership &membership, std::span<const char *const> settings,
                                            int most);

/// The server tests a policy's subquery on each row of the table. This adds the condition that the column is among its
/// values, so that an index can find the rows.
void list_memberships(Query *query, std::span<const char *const> settings);

} // namespace trickle::live
