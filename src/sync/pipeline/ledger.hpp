// The rows of a source and of its destination, sorted together by key. It spills to disk.
#pragma once

#include "sync/destination/link.hpp"
#include "sync/mapping/renderer.hpp"

namespace trickle::sync {

class Ledger {
  public:
    /// Where an entry is from.
    enum Side : char { destination = 'd', pending = 'p', source = 's' };

    Ledger(const Targets &targets, uint32 format);

    /// With `keeps_row` false it keeps the key, and only a digest of the rest.
    void add(Side side, const TrickleRecord &record, bool keeps_row);
    /// For a source row that cannot be mapped, and so equals none.
    void add_unmappable(const TrickleRecord &record);

    /// For what a destination has found. Returns its id, which lasts until the next call; null if none of ours could be
    /// so.
    TrickleText add_found(uint32 target, TrickleRecord record);
    /// Every row that it has there.
    void add_destination(Link &link, const Target &target);

    /// All that it has of one key.
    struct Line {
        struct Entry {
            uint64 digest;
            TrickleRecord record;
        };
        std::optional<Entry> destination, source;
        bool is_pending = false;

        /// These two are for a line that is not pending. The source's record comes before the destination's.
        const TrickleRecord &record() const { return (source ? source : destination)->record; }
        /// Null if both have the same row.
        const char *problem() const {
            return !source                                 ? "EXTRA"
                   : !destination                          ? "MISSING"
                   : source->digest != destination->digest ? "DIFFERENT"
                                                           : nullptr;
        }
    };
    static constexpr uint64 unmappable = 0;

    /// Ends the adding, or starts again from the first key.
    void rewind();
    /// In the current context. Empty after the last.
    std::optional<Line> next();
    void end() { tuplesort_end(sort_); }

  private:
    void put(Side side, const TrickleRecord &record, uint64 digest, bool keeps_row);
    uint64 digest_of(const TrickleRecord &record) const;
    Line::Entry entry_from(std::string_view bytes) const;
    void advance();

    Targets targets_;
    uint32 format_;
    Tuplesortstate *sort_;
    bool is_sorted_ = false;
    IdWriter id_;
    MemoryContext row_context_ = pg::make_context("trickle row");
    /// The entry that is being added, or the one that next() has read ahead; empty at the end.
    StringInfo bytes_ = makeStringInfo();
};

} // namespace trickle::sync
