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
/// Those that end after one position, and at or before the other. Returns when the last of them was written.
std::optional<TimestampTz> remove_envelopes(Oid stream, int64 after, int64 through);

/// The first of the kept positions after this one for which `matches(envelope, head)`.
template <class Matches>
std::optional<int64> find_position(const Progress &progress, int64 after, Matches matches) {
    std::optional<int64> found;
    MemoryContext scratch = pg::make_context("trickle envelope");
    for (int64 position = std::max(after, progress.retained_after) + 1; position <= progress.head && !found;
         MemoryContextReset(scratch))
        pg::in_context(scratch, [&] {
            CHECK_FOR_INTERRUPTS();
            std::optional<Envelope> envelope = find_envelope(progress.stream, position);
            if (!envelope)
                return void(position++);
            for (const core::Transaction &transaction : envelope->open().subspan(position - envelope->first)) {
                found = !found && matches(*envelope, transaction.head) ? position : found;
                position++;
            }
        });
    MemoryContextDelete(scratch);
    return found;
}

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
    /// One with no changes, and with a commit LSN of its own. Returns its position.
    int64 append_empty();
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
