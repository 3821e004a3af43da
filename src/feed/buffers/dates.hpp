// When the changes in some batches were committed.
//
// A transaction's last batch is written as it commits. But a stream table's changes stem from earlier commits to its
// sources, so its refresh can add two empty batches that say between which times those were.
#pragma once

#include "feed/buffers/buffer.hpp"

namespace trickle::feed {

/// trickle.clock_offset, in seconds, with which tests move the next function.
extern int clock_offset;

/// By the clock that dates batches.
inline TimestampTz dated(TimestampTz time) {
    return time + clock_offset * USECS_PER_SEC;
}

struct Period {
    TimestampTz earliest = DT_NOEND;
    TimestampTz latest = DT_NOBEGIN;

    bool is_empty() const { return earliest > latest; }
    void add(Period other) { *this = {std::min(earliest, other.earliest), std::max(latest, other.latest)}; }
};

/// For the refresh that has just written to this source. It does nothing unless that is captured.
void record_origin(Oid source, Period period);

class Dates {
  public:
    /// `is_derived` says that the batch is of a stream table.
    void add(const SegmentScan &batch, bool is_derived);
    /// Ends the adding.
    void finish();

    Period of(core::Xid xid, bool is_derived) const;
    Period whole() const;

  private:
    struct Entry {
        core::Xid xid;
        bool is_derived;
        TimestampTz committed_at;
        Period origin;

        std::pair<core::Xid, bool> key() const { return {xid, is_derived}; }
        Period period() const { return origin.is_empty() ? Period{committed_at, committed_at} : origin; }
    };
    /// Merges the entry into the last one if they are of one transaction.
    static void append(pg::Vector<Entry> &entries, const Entry &entry);

    pg::Vector<Entry> entries_;
};

} // namespace trickle::feed
