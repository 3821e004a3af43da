#pragma once

#include "live/worker/changes.hpp"
#include "live/results/requeries.hpp"
#include "live/results/rows.hpp"

namespace trickle::live {

/// Within run_in_scope(): brings rows that were exact before the changes up to date, with queries for only the keys
/// that those can have affected. Returns Requery::ByKey, or else why it takes a full requery; the rows are then as they
/// were.
Requery requery_by_key(const Definition &definition, const Scope &scope, const Bound &bound, std::span<const Hit> hits,
                       const RecentChanges &changes, Rows &rows);

} // namespace trickle::live
