// How far a stream table is behind. An idle table's records stand still, so this looks at the feed.
#pragma once

#include "core/changes/frontier.hpp"
#include "pg/memory.hpp"

namespace trickle::table {

/// The table and those that it is built on, as far as they do not yet show all that `commits` covers.
pg::Vector<Oid> tables_behind(Oid table, const core::Frontier &commits);

/// Why the table cannot be brought up to date by the changes that the feed has for it; null if it can.
const char *break_in_feed(Oid table);

/// Whether this transaction has made changes that the table does not show. No other can refresh it with those.
bool lacks_own_writes(Oid table);

} // namespace trickle::table
