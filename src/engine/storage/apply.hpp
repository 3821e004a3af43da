#pragma once

#include "engine/delta.hpp"
#include "engine/storage/locator.hpp"

namespace trickle::engine {

/// Makes the change in the locator's table. A row that goes and one that comes are one update if they have the same
/// values for the locator or for a key that a foreign key refers to, so no row is deleted while such a key stays.
/// Where the query proves no key and none is referred to, any unique index serves.
/// Raises TK003 if a row to delete is not there.
RowCounts apply(const Delta &delta, const Locator &locator);

[[noreturn]] void raise_diverged(Relation table);

} // namespace trickle::engine
