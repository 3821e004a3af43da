// Going through the changes of one transaction in the order made. Its writer has stored some and the decoder the
// rest, each in runs of its own; their sequence numbers say how the two interleave.
#pragma once

#include "relay/log/runs.hpp"

namespace trickle::relay {

/// The runs of one of the two, with one stretch of them in memory.
class Lane {
  public:
    explicit Lane(RunReader &reader) : reader_(reader) {}

    void begin(core::Xid xid, std::span<const core::RunPlace> places);
    int64 size() const { return size_; }
    int64 index() const { return index_; }
    bool at_end() const { return index_ == size_; }
    /// It reads nothing.
    void go_to(int64 index);

    /// The parts of the run that has the change at the index, and the index that follows that run.
    std::span<const core::RunPlace> run() const { return run_; }
    int64 end_of_run() const { return run_end_; }

    /// Returns false if the feed has lost the change. Otherwise it is `entries()[entry_index()]`.
    bool load();
    std::span<Entry> entries() const { return stretch_.entries; }
    int entry_index() const { return static_cast<int>(index_ - stretch_.before); }
    uint64 sequence() const { return stretch_.entries[entry_index()].batch.sequence(); }

  private:
    void rewind();

    RunReader &reader_;
    MemoryContext context_ = pg::make_context("trickle run");
    core::Xid xid_ = 0;
    std::span<const core::RunPlace> places_;
    std::span<const core::RunPlace> run_;
    int64 size_ = 0;
    int64 index_ = 0;
    int64 run_start_ = 0;
    int64 run_end_ = 0;
    /// Its `before` counts from the start of the lane.
    Stretch stretch_;
};

class TransactionScan {
  public:
    /// Starts after this many changes.
    void begin(const core::Transaction &transaction, int64 skipped);
    /// The lane that has the next change. Null at the end, or if something is lost.
    Lane *next();
    int64 ordinal() const { return written_.index() + decoded_.index() + 1; }
    /// Moves past the next change, and where that needs no reading also past the rest of its run.
    void skip_run(Lane &lane);

    /// Like Lane::load(), but it remembers a loss.
    bool load(Lane &lane) { return !(is_lost_ |= !lane.load()); }
    bool is_lost() const { return is_lost_; }
    void end() { reader_.end(); }

  private:
    RunReader reader_;
    Lane written_{reader_};
    Lane decoded_{reader_};
    bool is_lost_ = false;
};

} // namespace trickle::relay
