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

/// For all that has been written to stream tables since the last call. It does nothing unless that is captured.
void record_origin(Oid source, Period period);

class Dates {
  public:
    void add(const SegmentScan &batch);
    /// Ends the adding.
    void finish();

    /// For one of the batches. `is_derived` says that it is of a stream table.
    Period of(const SegmentScan &batch, bool is_derived) const;

  private:
    struct Commit {
        core::Xid xid;
        TimestampTz time;
    };
    /// Two that follow each other are about the transaction's batches since the two before.
    struct Origin {
        std::array<uint64, 2> place;
        TimestampTz time;
    };
    pg::Vector<Commit> commits_;
    pg::Vector<Origin> origins_;
};

} // namespace trickle::feed
