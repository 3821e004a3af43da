// What is on record of a *rollup*, which is a stream table with a `frozen` condition. Write it only under the table's
// Refresh lock.
#pragma once

#include "feed/source.hpp"
#include "table/rollups/horizon.hpp"
#include "table/refresh/partitions.hpp"

namespace trickle::table {

/// A cut as it is stored: "< value" or "<= value", so that it outlasts a dump, and a change of the key's type.
struct StoredCut {
    /// Null for the place before all values.
    const char *text = nullptr;

    static StoredCut of(const plan::Scale &scale, const plan::Cut &cut);
    plan::Cut in(const plan::Scale &scale) const;
};

struct StoredRange {
    StoredCut from = {}, to = {};

    bool is_empty() const { return to.text == nullptr; }
    /// Widens it to take in the other, which has an end.
    void add(const plan::Scale &scale, const plan::Range &other);
};

/// A row of trickle_store.rollup, which explains the fields.
struct Rollup {
    Oid table;
    const char *key = "";
    StoredCut boundary = {};
    StoredCut state_from = {};
    std::optional<core::Frontier> examined = {};
    int64 held_rows = 0;
    TimestampTz released_at = 0;
    int64 late_inserts = 0;
    int64 late_deletes = 0;
    StoredRange inserted = {};
    StoredRange deleted = {};
    StoredRange doubt = {};

    /// Whether a row of the table as it is now is frozen. Its Vars count the columns from 1.
    Node *frozen_condition() const;
};

std::optional<Rollup> find_rollup(Oid table, Snapshot snapshot = nullptr);
/// One with nothing frozen, if it has none.
Rollup get_rollup(Oid table);
bool has_rollups();
void store_rollup(const Rollup &rollup);
void remove_rollup(Oid table);

/// What a dump must carry, as name=value; and the reverse, which returns whether the option is one of those.
pg::Vector<const char *> rollup_options(Oid table, Snapshot snapshot);
bool restore_rollup_option(Oid table, const char *option);

/// A partition of a source that was dropped or detached, after all that had frozen by then was settled. With the
/// table itself as the partition: its query was changed, or something that this rests on.
struct Departure {
    Oid table;
    Oid partition;
    /// No stage held anything of its rows.
    bool is_released;
    bool feeds_live_rows;
};

std::optional<Departure> find_departure(Oid table, Oid partition);
/// It needs no lock.
void store_departure(const Departure &departure);
/// But for those of partitions that are still there.
void forget_departures(Oid table, const Partitions &members);

} // namespace trickle::table
