// The method of capture that a source's owner chooses.
#pragma once

#include "feed/source.hpp"
#include "pg/ddl/followers.hpp"

namespace trickle::table {

/// For a table of the current role, or all its partitions.
void set_capture(Oid relation, feed::Method wanted, bool is_deferred = false);

/// Hands WAL capture on to a table that takes the source's name.
extern const pg::Follower capture_follower;

} // namespace trickle::table
