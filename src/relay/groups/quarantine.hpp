// What a group has set aside because it could not be applied: changes that its reader has rejected, records of a sync,
// or whole transactions of a transformation. It is changed under the group's lock, or that of a seat.
#pragma once

#include "feed/source.hpp"

namespace trickle::relay {

/// For a transaction, `ordinal` is the number of its partition, and `part` counts its batches from 0.
struct RecordPlace {
    int64 position;
    int64 ordinal;
    int32 part;

    auto operator<=>(const RecordPlace &) const = default;
};

/// A row of the table `quarantine`.
struct Poison {
    enum class State {
        /// A sync, or a partition of a transformation, is paused at it.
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
    feed::ConsumerId group = InvalidOid;
    int64 replayed_at = 0;

    Poison in(State other) const { return {place, other, table, row_hash, name_hash}; }
};

/// A row of the table `quarantine_row`.
struct PoisonRow {
    const char *change_id;
    /// A TrickleOperation, for a record.
    int32 operation;
    const char *error;
    Datum changes;
    pg::NullableValue cells = {};
    const char *error_code = nullptr;
    TimestampTz found_at = GetCurrentTimestamp();
    feed::ConsumerId group = InvalidOid;
    RecordPlace place = {};
};

enum class Remedy { Retry, Quarantine, Replay, Drop };

/// The others are for what is in quarantine.
inline bool is_for_pause(Remedy remedy) {
    return remedy == Remedy::Retry || remedy == Remedy::Quarantine;
}

/// In order of place.
pg::Vector<Poison> poisons_of(feed::ConsumerId group);
/// Those of one change: the parts of its transaction, or the two records that a change of key makes.
pg::Vector<Poison> poisons_named(feed::ConsumerId group, const char *change_id);
std::optional<Poison> find_poison(feed::ConsumerId group, RecordPlace place);
pg::Vector<Poison> poisons_at(feed::ConsumerId group, int64 position, int64 ordinal);
/// One of those with the earliest position from this one on.
std::optional<Poison> first_poison_from(feed::ConsumerId group, int64 position);
/// In order of position.
pg::Vector<Poison> poisons_in(feed::ConsumerId group, Poison::State state);
/// One of those with the earliest position.
std::optional<Poison> first_poison_in(feed::ConsumerId group, Poison::State state);
/// Whether anything that it has set aside has yet to be applied.
bool has_undelivered_poison(feed::ConsumerId group);
PoisonRow get_poison_row(feed::ConsumerId group, RecordPlace place);

void store_poison(feed::ConsumerId group, Poison poison);
void store_poison_row(feed::ConsumerId group, RecordPlace place, PoisonRow row);
/// To another group's quarantine. If a record there has its place, it gets a later part.
void copy_poison(Poison poison, feed::ConsumerId to);
/// Removes it; or with an error, puts it back in quarantine.
void end_replay(feed::ConsumerId group, RecordPlace place, const char *error);
void remove_poison(feed::ConsumerId group, RecordPlace place);
void remove_pausing_poisons(feed::ConsumerId group);
void remove_poisons(feed::ConsumerId group);

} // namespace trickle::relay
