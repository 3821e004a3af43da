#pragma once

#include "engine/delta.hpp"
#include "engine/locator.hpp"

namespace trickle::engine {

/// Makes the change in the locator's table. A row that goes and one that comes are one update if they have the same
/// values for the locator or for any unique index, so no row is deleted while a key of it stays.
/// Raises TK003 if a row to delete is not there.
RowCounts apply(const Delta &delta, const Locator &locator);

[[noreturn]] void raise_diverged(Relation table);

} // namespace trickle::engine
