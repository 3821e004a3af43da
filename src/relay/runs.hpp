// Fetching the changes of a transaction from the feed, a run at a time.
#pragma once

#include "core/batch.hpp"
#include "core/envelope.hpp"
#include "feed/buffer.hpp"

namespace trickle::relay {

/// A change, with a reader that has just read its operation.
struct Entry {
    Oid source;
    core::Operation operation;
    core::BatchReader batch;
};

/// Adds the changes of a batch, which must stay where it is.
void add_entries(Oid source, std::string_view batch, pg::Vector<Entry> &entries);

class RunReader {
  public:
    /// The changes of these parts of one run, in the order in which they were made. Empty if the feed has lost any.
    std::optional<pg::Vector<Entry>> read(core::Xid xid, std::span<const core::Part> parts);
    void end();

  private:
    struct Buffer {
        Oid source;
        pg::Vector<feed::SegmentScan> segments;
    };

    const Buffer &open(Oid source);

    MemoryContext context_ = CurrentMemoryContext;
    pg::Vector<Buffer> buffers_;
};

} // namespace trickle::relay
