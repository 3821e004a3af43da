// The records for one write to a destination.
#pragma once

#include "sync/definition/generation.hpp"
#include "sync/pipeline/poison.hpp"
#include "sync/pipeline/tally.hpp"

namespace trickle::sync {

struct Batch {
    /// It ends with the row that brings it to this much memory. A worker has two, and its destination's copy of one.
    static constexpr Size max_bytes = Size{8} * 1024 * 1024;

    /// What keeps the sync from going on. A batch that has one is not to be written.
    enum class Obstacle { None, Poison, MappingChanged, RowsChanged };

    struct NewPoison {
        Poison poison;
        PoisonRow row;
    };

    relay::Place start = {};
    /// It is within a transaction only if that is too large for one batch, and is all that the batch has.
    relay::Place end = {};
    /// Of the transaction at the end.
    uint64 mark = 0;
    /// The stream may have more.
    bool is_full = false;
    /// Some of its rows are kept only until they are acknowledged.
    bool has_backfill = false;
    Size bytes = 0;
    pg::Vector<TrickleRecord> records = {};

    /// What is to change in the quarantine before it is written.
    pg::Vector<NewPoison> poisons = {};
    pg::Vector<RecordPlace> superseded = {};
    /// And in the tallies. Empty if the generation has none.
    std::optional<pg::Vector<RowCount>> counts = {};

    Obstacle obstacle = Obstacle::None;
    int64 obstacle_position = 0;
    const char *obstacle_table = nullptr;

    bool ends_transaction() const { return end.ordinal == relay::Place::whole; }
    /// The destination has been given the beginning of its transaction.
    bool continues() const { return start.ordinal != relay::Place::whole && start.ordinal > 0; }
};

/// A record that the destination has rejected.
struct Refusal {
    RecordPlace place;
    const char *message;
};

/// The next batch after the place, in the current context. It writes nothing. `refusals` are in order.
Batch collect_batch(const Generation &generation, relay::Place after, std::span<const Refusal> refusals);

/// Sets the flags SUPERSEDED and FRESH, for a destination that keeps one row for each key.
void fold(std::span<TrickleRecord> records, int target_count);

/// Zero if that position is not kept.
uint64 mark_of(Oid stream, int64 position);

} // namespace trickle::sync
