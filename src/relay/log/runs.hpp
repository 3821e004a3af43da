// Fetching the changes of a transaction from the feed, a run at a time.
#pragma once

#include "core/changes/batch.hpp"
#include "core/changes/envelope.hpp"
#include "feed/buffers/buffer.hpp"

namespace trickle::relay {

/// A change, with a reader that has just read its operation.
struct Entry {
    Oid source;
    core::Operation operation;
    core::BatchReader batch;
};

/// Adds the changes of a batch, which must stay where it is.
void add_entries(Oid source, std::string_view batch, pg::Vector<Entry> &entries);

/// Consecutive changes of a run, in the order in which they were made.
struct Stretch {
    /// How many of the run's come before them.
    int64 before = 0;
    pg::Vector<Entry> entries = {};
};

class RunReader {
  public:
    /// One with the change that follows the first `skipped` of the run with these parts. Empty if the feed has lost
    /// any.
    std::optional<Stretch> read(core::Xid xid, std::span<const core::RunPlace> places, int64 skipped);
    void end();

  private:
    struct Buffer {
        Oid source;
        pg::Vector<feed::SegmentScan> segments;
    };

    const Buffer &open(Oid source);
    template <class Visit>
    int64 each_batch(feed::SegmentScan &scan, core::Xid xid, uint64 run, int64 changes, Visit visit);
    std::optional<Stretch> read_one_batch(core::Xid xid, const core::RunPlace &part, int64 skipped);

    MemoryContext context_ = pg::make_context("trickle buffers");
    pg::Vector<Buffer> buffers_;
};

} // namespace trickle::relay
