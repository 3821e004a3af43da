// Turning a record that a sync could not write into a row of the quarantine, and back.
#pragma once

#include "relay/delivery/change.hpp"
#include "relay/schemas/shape.hpp"
#include "trickle_destination.h"
#include "relay/groups/quarantine.hpp"

namespace trickle::sync {

using relay::Poison;
using relay::PoisonRow;
using relay::RecordPlace;

inline constexpr int max_quarantined = 10'000;

inline RecordPlace place_of(const TrickleRecord &record) {
    return {record.position, record.ordinal, record.part};
}

uint64 row_hash(Oid table, TrickleText id);

/// Copies what it needs of the source row, which may be one that cannot be printed.
PoisonRow describe_poison(const TrickleRecord &record, const relay::Table &table, const relay::Cell *row,
                          const char *error);
/// The source row again, for the table in this shape. Raises if it is not known.
const relay::Cell *cells_of(const PoisonRow &stored, const relay::Table &table);

} // namespace trickle::sync
