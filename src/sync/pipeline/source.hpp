// Puts a table's rows in a ledger, as its mapping makes them: all, the next piece, or those with certain keys.
#pragma once

#include "sync/mapping/mapper.hpp"
#include "sync/pipeline/ledger.hpp"

namespace trickle::sync {

/// It reads under the active snapshot, and keeps no lock.
class SourceReader {
  public:
    SourceReader(Ledger &ledger, const relay::Table &table, Mapper::Entry entry, bool keeps_rows)
        : ledger_(ledger), table_(table), entry_(entry), keeps_rows_(keeps_rows) {}

    void read_all();
    /// Moves `progress` past the piece, and gives it a cursor after the last. Returns the keys, as DELETE records.
    pg::Vector<TrickleRecord> read_piece(TableProgress &progress);
    /// Returns false if no index leads from these ids to their rows.
    bool read_rows_with(std::span<const std::string_view> ids);

  private:
    struct Probe;

    /// Returns whether the destination is to have the row.
    bool add(const relay::Leaf &leaf, TupleTableSlot *slot);
    /// Calls `goes_on(slot)` for each row, or for each from the first of these blocks to the last.
    template <class Visit>
    void scan(const relay::Leaf &leaf, std::optional<std::pair<int64, int64>> blocks, Visit goes_on);
    Probe *open_probe(const relay::Leaf &leaf) const;
    bool read_rows_with(const relay::Cell *key, const relay::Leaf &leaf, const Probe &probe);

    Ledger &ledger_;
    const relay::Table &table_;
    Mapper::Entry entry_;
    bool keeps_rows_;
    relay::Cell *row_ = pg::make_array<relay::Cell>(table_.columns.size());
    /// Of the rows that have been mapped.
    Size bytes_ = 0;
    MemoryContext row_context_ = pg::make_context("trickle row");
};

} // namespace trickle::sync
