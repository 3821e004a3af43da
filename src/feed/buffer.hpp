// A source's buffer: a table of batches, indexed by transaction, with one sentinel row that proves it was
// never emptied behind our back.
#pragma once

#include "core/frontier.hpp"
#include "pg/memory.hpp"

namespace trickle::feed {

/// The largest batch that stays inline in a buffer's row.
inline constexpr int inline_batch_size = 7900;

Oid create_buffer(Oid source);
bool is_buffer_intact(Oid buffer);

/// Does nothing if the buffer is gone: its consumers will notice, and a writer must not fail on their account.
void write_batch(Oid buffer, uint64 flush, int changes, const bytea *batch);

/// Visits the batches that `to` covers and `from` does not, those of one transaction in the order written.
class BufferScan {
  public:
    /// The buffer must exist.
    BufferScan(Oid buffer, const core::Frontier &from, const core::Frontier &to, LOCKMODE mode = AccessShareLock);

    bool next();
    int changes() const;
    TimestampTz written_at() const;
    int64 size() const;
    /// May allocate.
    std::string_view batch() const;
    void remove();
    void end();

  private:
    Datum column(int number) const;
    void start_range();

    core::Frontier from_;
    core::Frontier to_;
    std::span<const core::XidRange> ranges_;
    Relation table_;
    Relation index_;
    IndexScanDesc scan_;
    TupleTableSlot *row_;
};

} // namespace trickle::feed
