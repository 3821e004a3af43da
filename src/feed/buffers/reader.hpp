// Reading a source's changes between two frontiers.
#pragma once

#include "feed/buffers/buffer.hpp"

namespace trickle::feed {

struct Backlog {
    int64 batches = 0;
    /// One that was written across a rotation counts twice.
    int64 transactions = 0;
    int64 changes = 0;
    int64 bytes = 0;
    std::optional<TimestampTz> oldest;
    bool has_two_phase_commit = false;
    /// Changes are missing among them.
    bool is_interrupted = false;
};

/// Counts up to `max_batches` of what `to` covers and `from` does not. Empty if the source has no sound buffer.
/// It does not wait for the decoder.
std::optional<Backlog> measure_backlog(Oid source, const core::Frontier &from, const core::Frontier &to,
                                       int64 max_batches = INT64_MAX);

/// Whether measuring would wait for what may last, such as a drop that has yet to commit. A report asks this first.
bool is_buffer_locked(Oid source);

/// Waits until the source's buffer has all that the frontier covers. False if it never will.
bool is_drained(Oid source, const core::Frontier &to);

/// True also if there is no telling. With `routed`, it leaves out what does not concern that consumer (see route.hpp).
bool has_backlog(Oid source, const core::Frontier &cursor, const core::Frontier &to, ConsumerId routed = InvalidOid);

/// A source whose buffer is proven to hold every change after a frontier.
class Reader {
  public:
    /// Raises TK001 if there is no such proof. If it finds `max_batches`, it stops counting, and must not be read.
    Reader(Oid source, const core::Frontier &from, const core::Frontier &to, ConsumerId routed = InvalidOid,
           int64 max_batches = INT64_MAX);

    const Backlog &backlog() const { return backlog_; }

    /// Receives a row that came (weight 1) or went (-1), in a memory context that is reset soon after.
    using Sink = void (*)(void *argument, const Datum *values, const bool *nulls, int weight);

    /// Passes these columns, in this order, of each changed row to `sink`. If the changes cannot all be told as such
    /// rows, it stops and returns why, as words that follow the source's name.
    const char *read(std::span<const Form_pg_attribute> columns, Sink sink, void *argument) const;

    /// Calls `visit(scan)` for each batch, empty ones included.
    template <class Visit>
    void each(Visit visit) const {
        require_whole(each_batch(source_, from_, to_, [&](const SegmentScan &scan) { return visit(scan), true; }));
    }

  private:
    void require_whole(bool is_intact) const;

    Source source_;
    core::Frontier from_;
    core::Frontier to_;
    ConsumerId routed_;
    Backlog backlog_;
    pg::Vector<std::string_view> kept_;
};

/// As Reader::read(), for the bytes of one batch.
const char *read_batch(std::string_view bytes, std::span<const Form_pg_attribute> wanted, Reader::Sink sink,
                       void *argument);

} // namespace trickle::feed
