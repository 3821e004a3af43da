// Carries the choice of WAL capture through a dump. Each consumer's definition names its tables that have it. A restore
// may come to that before it has made the tables, so the names are kept until someone subscribes to them.
#pragma once

#include "feed/source.hpp"

namespace trickle::feed {

/// Qualified and quoted.
pg::Vector<const char *> wal_sources_of(ConsumerId consumer);
void restore_wal_source(ConsumerId consumer, const char *name);
void forget_wal_sources(ConsumerId consumer);

/// For a table that is captured now. Has the decoder take it over, if a restored consumer has named it.
void apply_restored_method(Oid relation);

} // namespace trickle::feed
