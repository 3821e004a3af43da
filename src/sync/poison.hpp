// The records that a sync could not write. Changed under its group's lock.
#pragma once

#include "relay/change.hpp"
#include "relay/shape.hpp"
#include "trickle_destination.h"

namespace trickle::sync {

struct RecordPlace {
    int64 position;
    int64 ordinal;
    int32 part;

    static RecordPlace of(const TrickleRecord &record) { return {record.position, record.ordinal, record.part}; }
    auto operator<=>(const RecordPlace &) const = default;
};

/// A row of the table `poison`.
struct Poison {
    enum class State {
        /// The sync is paused at it.
        Pausing,
        Quarantined,
        /// Someone has asked for a replay.
        Due,
        /// A later change has its key, so a replay would write a stale row.
        Superseded,
    };

    RecordPlace place;
    State state;
    Oid table;
    uint64 row_hash;
    uint64 name_hash;

    Poison in(State other) const { return {place, other, table, row_hash, name_hash}; }
};

/// A row of the table `poison_row`.
struct PoisonRow {
    const char *change_id;
    TrickleOperation operation;
    const char *error;
    Datum changes;
    pg::NullableValue cells;

    /// Copies what it needs of the source row, which may be one that cannot be printed.
    static PoisonRow describe(const TrickleRecord &record, const relay::Table &table, const relay::Cell *row,
                              const char *error);
    /// The source row again, for the table in this shape. Raises if it is not known.
    const relay::Cell *cells_for(const relay::Table &table) const;
};

inline constexpr int max_quarantined = 10'000;

uint64 row_hash(Oid table, TrickleText id);

/// In order of place.
pg::Vector<Poison> poisons_of(feed::Consumer group);
std::optional<Poison> find_poison(feed::Consumer group, RecordPlace place);
PoisonRow get_poison_row(feed::Consumer group, RecordPlace place);
/// Those of one change, of which a key's change makes two.
pg::Vector<Poison> poisons_named(feed::Consumer group, const char *change_id);

void store_poison(feed::Consumer group, const Poison &poison);
void store_poison_row(feed::Consumer group, RecordPlace place, const PoisonRow &row);
void remove_poison(feed::Consumer group, RecordPlace place);
void remove_pausing_poisons(feed::Consumer group);
void remove_poisons(feed::Consumer group);

} // namespace trickle::sync
