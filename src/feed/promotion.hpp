// What a server that has been promoted can tell about the commits of the primary before it.
#pragma once

#include "pg/memory.hpp"

namespace trickle::feed {

/// For a primary: the standbys that each commit waits for, if it waits for every one that could be promoted in their
/// place. Empty while that cannot be told, because `known` may still be they, and some are not connected.
std::optional<pg::Vector<const char *>> required_standbys(const pg::Vector<const char *> &known);

/// For a primary: how far the WAL has reached all the standbys that are connected.
XLogRecPtr wal_on_standbys();

/// Whether this server has every synchronous commit of the primary on that timeline: it was promoted from there after
/// it had received that primary's shutdown, or as one of those standbys.
bool has_promotion_lost_nothing(int64 timeline, const pg::Vector<const char *> &standbys);

} // namespace trickle::feed
