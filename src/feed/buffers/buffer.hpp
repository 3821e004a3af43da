// A source's buffer is one or more segments: tables of batches, indexed by transaction, each with a sentinel row
// that proves it was never emptied behind our back. Any segment may take any batch, and readers read them all.
//
// Many partitions that are captured at once get one *shared* segment, since each new table would take several locks.
// Its rows also name their source. It is always logged, and never truncated.
#pragma once

#include "feed/source.hpp"

namespace trickle::feed {

/// The largest batch that stays inline in a buffer's row.
inline constexpr int inline_batch_size = 7900;
/// Where the batch begins in its row. With that much room before it, a large one becomes a row without being copied.
inline constexpr int batch_lead = 64;
/// What a batch's row takes besides the batch.
inline constexpr int batch_overhead = 72;

/// A transaction's batches come in runs, whose flush numbers differ only in their low bits. A run has all the changes
/// to any table between two moments, and about this many bytes at most.
inline constexpr Size max_run_bytes = Size{256} * 1024;
inline constexpr int run_shift = 24;
constexpr uint64 start_of_next_run(uint64 flush) {
    return ((flush >> run_shift) + 1) << run_shift;
}
/// Above any flush number of the writer's own. A transaction that refreshed and then wrote must not take the batches
/// that are decoded from it for ones that it has read.
inline constexpr uint64 first_decoded_flush = uint64{1} << 61;
inline constexpr uint64 first_decoded_run = first_decoded_flush >> run_shift;

/// The flush numbers of empty batches that tell the readers of an ordered source what DDL has done to it.
enum class Mark : uint64 {
    Altered = uint64{1} << 62,
    RowsChanged,
    /// It has joined or left a family with no rows.
    MovedEmpty,
    /// Its rows have changed only in some columns, of which the readers have a record.
    ValuesChanged,
};

/// That of an empty batch which says that the transaction was committed in two phases.
inline constexpr uint64 prepared_flush = static_cast<uint64>(Mark::Altered) - 1;

/// As the count of an empty batch's changes: capture was broken before it, so some are missing.
inline constexpr int interruption = -1;
/// Likewise: its time is one at which the changes of its transaction have their origin (see dates.hpp).
inline constexpr int origin = -2;

enum Durability { logged, logged_and_flushed, unlogged };
/// trickle.change_buffer_durability
extern int durability;

Oid create_segment(const Source &source);
Oid create_shared_segment(Oid parent);
bool is_shared(Oid segment);
/// Those that are in this database now.
pg::Vector<Oid> shared_segments();
/// Deletes the source's batches that the frontier covers, if the segment is a shared one.
void remove_shared_batches(Oid source, Oid segment, const core::Frontier &through);
/// From now on, a DELETE of any of its rows leaves it damaged rather than short of changes.
void watch_segment(Oid segment);
/// The caller has it locked exclusively.
void empty_segment(Oid segment);

/// Whether it is sound, and has no batch that the frontier does not cover.
bool is_segment_spent(Oid source, Oid segment, const core::Frontier &cleaned);
bool is_buffer_intact(const Source &source);
/// Rewrites the buffer; the caller keeps out the source's writers.
void set_buffer_logged(Source &source, bool is_logged);

struct Batch {
    core::Xid xid;
    uint64 flush;
    int changes;
    TimestampTz written_at;
    /// Where the WAL stood. The greatest of a transaction's orders it among the others.
    XLogRecPtr commit_lsn;
    /// Null for a batch that is there only for its commit LSN, or as a mark.
    const bytea *bytes;
    /// The `batch_lead` bytes before those may be written to.
    bool has_lead = false;
};

/// Writes to `segment` if that needs no waiting, and else to the one that has taken over. Does nothing if the buffer
/// is gone: its consumers will notice, and a writer must not fail on their account.
void write_batch(Oid source, Oid segment, const Batch &batch);

/// Visits the batches of one segment that `to` covers and `from` does not.
class SegmentScan {
  public:
    /// Empty if the segment is missing or was emptied. It stays locked only until end().
    static std::optional<SegmentScan> begin(Oid source, Oid segment, const core::Frontier &from,
                                            const core::Frontier &to);

    /// Goes over to the batches of one run, whatever the frontiers were. Its transaction has ended before the scan
    /// began.
    void seek(core::Xid xid, uint64 run);

    bool next();
    core::Xid xid() const;
    uint64 flush() const;
    XLogRecPtr commit_lsn() const;
    bool is_empty() const { return changes() <= 0 && size() == 0; }
    int changes() const;
    TimestampTz written_at() const;
    int64 size() const;
    /// May allocate.
    std::string_view batch() const;
    void remove();
    void end();

  private:
    SegmentScan(Relation table, Oid index);
    void start(Oid source, const core::Frontier &from, const core::Frontier &to);
    void start_range();
    void rescan(std::span<ScanKeyData> keys, bool wants_keys = false);
    void read_ahead(core::Xid from);
    bool next_read_ahead();
    Datum column(int number) const;

    Oid source_ = InvalidOid;
    core::Frontier from_;
    core::Frontier to_;
    std::span<const core::XidRange> ranges_;
    Relation table_;
    Relation index_;
    IndexScanDesc scan_ = nullptr;
    TupleTableSlot *row_;
    bool is_in_run_ = false;

    struct IndexEntry {
        core::Xid xid;
        uint64 flush;
        ItemPointerData row;
    };
    /// The transactions that are sought mostly follow each other, so one descent of the index serves many. These are
    /// all the entries from one id up to, but not of, another.
    pg::Vector<IndexEntry> ahead_;
    core::Xid ahead_from_ = 0;
    core::Xid ahead_to_ = 0;
    /// Those of the run, if it is among them.
    std::optional<std::span<const IndexEntry>> run_;
};

/// Calls `visit(scan)` for each such batch of the buffer until it returns false. Returns whether all the segments
/// that it came to were intact.
template <class Visit>
bool each_batch(const Source &source, const core::Frontier &from, const core::Frontier &to, Visit visit) {
    bool goes_on = true;
    for (int i = 0; i < source.segments.size() && goes_on; i++) {
        std::optional<SegmentScan> scan = SegmentScan::begin(source.relation, source.segments[i], from, to);
        if (!scan)
            return false;
        while (goes_on && scan->next())
            goes_on = visit(*scan);
        scan->end();
    }
    return true;
}

} // namespace trickle::feed
