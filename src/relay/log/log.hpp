// A stream's transactions in order, as envelopes. A position that has none is a gap, where changes were lost.
#pragma once

#include "core/changes/envelope.hpp"
#include "relay/streams/stream.hpp"

namespace trickle::relay {

/// A row of the table `envelope`.
struct Envelope {
    Oid stream;
    int64 first;
    int64 last;
    int64 epoch;
    TimestampTz ordered_at;
    int64 changes_before;
    int64 bytes_before;
    core::Frontier frontier;
    Datum sealed;

    /// Raises TK002 if its version or its checksum is wrong.
    std::span<const core::Transaction> open() const;
};

/// The one that has this position, if it is kept.
std::optional<Envelope> find_envelope(Oid stream, int64 position);
/// Those that end after one position, and at or before the other.
void remove_envelopes(Oid stream, int64 after, int64 through);

/// A frontier that covers no transaction after this position. Empty if they are not kept.
std::optional<core::Frontier> frontier_after(Oid stream, int64 position);

/// The commit LSN of an empty transaction that ends a round, so that frontier_after() covers exactly what precedes it.
inline constexpr uint64 cut_lsn = 0;

/// The first gap after this position, which is still kept. PG_INT64_MAX if there is none.
int64 gap_after(const Progress &progress, int64 position);

/// Gives transactions the next positions. The caller holds the Order lock, and stores the progress.
class LogWriter {
  public:
    /// `frontier` covers none of them.
    LogWriter(Progress &progress, const core::Frontier &frontier);

    void append(const core::Transaction &transaction);
    void finish();

  private:
    Progress &progress_;
    Progress before_;
    core::Frontier frontier_;
    MemoryContext context_;
    pg::Vector<core::Transaction> transactions_;
    Size size_ = 0;
    bool has_begun_ = false;
};

} // namespace trickle::relay
