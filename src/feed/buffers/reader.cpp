#include "feed/buffers/reader.hpp"

#include "feed/capture/encode.hpp"
#include "core/changes/batch.hpp"
#include "feed/consumers/cleanup.hpp"
#include "feed/wal/drain.hpp"
#include "pg/fence.hpp"
#include "pg/trees/nodes.hpp"
#include "feed/buffers/writers.hpp"
#include "feed/consumers/route.hpp"
#include "pg/session/locks.hpp"

namespace trickle::feed {

namespace {

/// A reader copies so much of its batches as it counts them, and so need not come back for a small backlog.
constexpr int64 max_kept_bytes = 32 * 1024;

/// Returns whether the buffer is intact.
bool count_batches(const Source &source, const core::Frontier &from, const core::Frontier &to, int64 max_batches,
                   Backlog &backlog, pg::Vector<std::string_view> *kept = nullptr) {
    core::Xid last_xid = 0;
    return each_batch(source, from, to, [&](const SegmentScan &scan) {
        backlog.has_two_phase_commit |= scan.flush() == prepared_flush;
        backlog.is_interrupted |= scan.changes() == interruption;
        if (scan.is_empty())
            return true;
        backlog.transactions += std::exchange(last_xid, scan.xid()) != scan.xid();
        backlog.changes += scan.changes();
        backlog.bytes += scan.size();
        if (kept && backlog.bytes <= max_kept_bytes) {
            std::string_view batch = scan.batch();
            kept->push_back(
                {static_cast<char *>(memcpy(palloc(batch.size()), batch.data(), batch.size())), batch.size()});
        }
        backlog.oldest = std::min(backlog.oldest.value_or(DT_NOEND), scan.written_at());
        return ++backlog.batches < max_batches;
    });
}

/// The source as it is once its buffer has all that `to` covers. Empty if it never will.
std::optional<Source> drained_source(Oid relation, const core::Frontier &to) {
    std::optional<Source> source = find_source(relation);
    if (!source || source->method != Method::Wal)
        return source;
    pg::wait_point("capture_draining");
    Drain drained = drain(*source, to);
    // The buffer may have got another segment meanwhile. A switch to triggers drains the slot, and then lets it go.
    std::optional<Source> now = find_source(relation);
    if (drained != Drain::Done && now && (now->method != Method::Wal || now->proof != source->proof))
        return drained_source(relation, to);
    if (drained == Drain::Stalled)
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("could not get the latest changes to table \"%s\" from the WAL", get_rel_name(relation)),
                errdetail("The decoder has made no progress for 10 seconds."),
                errhint("Look in the server log for its errors, and check that max_worker_processes has room for it."));
    return drained == Drain::Done ? now : std::nullopt;
}

core::Frontier place_of(ConsumerId routed, Oid source, const core::Frontier &cursor) {
    std::optional<Subscription> subscription =
        OidIsValid(routed) && has_router(source) ? find_subscription(routed, source) : std::nullopt;
    return subscription ? place_in(*subscription, cursor) : cursor;
}

/// The router may have moved the place on meanwhile, and cleanup with it, over nothing that the consumer needs.
bool reaches_place(ConsumerId routed, Oid source, const core::Frontier &from) {
    std::optional<core::Frontier> cleaned = find_cleaned_through(source);
    return cleaned && (from.includes(*cleaned) || place_of(routed, source, from).includes(*cleaned));
}

[[noreturn]] void raise_history_lost(Oid source, const char *detail) {
    ereport(ERROR, errcode(pg::history_lost),
            errmsg("changes to table \"%s\" have been lost", pg::exists(source) ? get_rel_name(source) : "(dropped)"),
            errdetail("%s", detail), errhint("Call trickle.repair_stream_table() to rebuild the stream table."));
    pg_unreachable();
}

/// Picks the wanted columns out of the rows of one batch.
class Projection {
  public:
    Projection(const core::BatchReader &batch, std::span<const Form_pg_attribute> wanted)
        : wanted_(wanted), stored_(pg::make_array<core::Value>(batch.column_count())),
          values_(pg::make_array<Datum>(wanted.size())), nulls_(pg::make_array<bool>(wanted.size())) {
        for (Form_pg_attribute next : wanted) {
            // Both are nearly always in order of column number, so the search starts where the last one ended.
            std::size_t count = batch.column_count(), start = positions_.empty() ? 0 : positions_.back() + 1;
            for (std::size_t i = start; i < start + count; i++)
                if (core::Column column = batch.column(i % count);
                    column.number == next->attnum && column.type == next->atttypid && column.length == next->attlen) {
                    positions_.push_back(i % count);
                    break;
                }
        }
    }

    bool is_complete() const { return positions_.span().size() == wanted_.size(); }

    void pass_row(core::BatchReader &batch, int weight, Reader::Sink sink, void *argument) {
        pg::call_core([&] { batch.read_row(stored_); });
        for (int i = 0; i < positions_.size(); i++) {
            core::Value value = stored_[positions_[i]];
            nulls_[i] = value.data() == nullptr;
            values_[i] = nulls_[i] ? 0 : pg::from_image(value, wanted_[i]->attlen, wanted_[i]->attbyval);
        }
        sink(argument, values_, nulls_, weight);
    }

  private:
    std::span<const Form_pg_attribute> wanted_;
    pg::Vector<std::size_t> positions_;
    core::Value *stored_;
    Datum *values_;
    bool *nulls_;
};

} // namespace

const char *read_batch(std::string_view bytes, std::span<const Form_pg_attribute> wanted, Reader::Sink sink,
                       void *argument) {
    core::BatchReader batch = open_batch(bytes);
    Projection projection(batch, wanted);
    if (!projection.is_complete())
        return "was changed before all the columns needed were captured";
    while (!batch.at_end()) {
        core::Operation operation = pg::call_core([&] { return batch.read_operation(); });
        if (operation == core::Operation::Truncate)
            return "was truncated";
        if (std::ranges::count(batch.gaps(), core::Gap::TooLarge) > 0)
            return "had a change to a row too large to capture";
        if (!batch.gaps().empty())
            return "had a change whose old row is not in the WAL, which needs REPLICA IDENTITY FULL";
        if (core::has_old_row(operation))
            projection.pass_row(batch, -1, sink, argument);
        if (core::has_new_row(operation))
            projection.pass_row(batch, 1, sink, argument);
    }
    return nullptr;
}

std::optional<Backlog> measure_backlog(Oid source, const core::Frontier &from, const core::Frontier &to,
                                       int64 max_batches) {
    std::optional<Source> captured = find_source(source);
    Backlog backlog;
    return captured && count_batches(*captured, from, to, max_batches, backlog) ? std::optional(backlog) : std::nullopt;
}

bool is_buffer_locked(Oid source) {
    // The janitor locks only the other segments, and only for a moment.
    std::optional<Source> captured = find_source(source);
    if (!captured)
        return false;
    if (!ConditionalLockRelationOid(captured->active_segment, AccessShareLock))
        return true;
    UnlockRelationOid(captured->active_segment, AccessShareLock);
    return false;
}

bool is_drained(Oid source, const core::Frontier &to) {
    return drained_source(source, to).has_value();
}

bool has_backlog(Oid source, const core::Frontier &cursor, const core::Frontier &to, ConsumerId routed) {
    std::optional<Source> captured = drained_source(source, to);
    if (captured && is_quiet_since(source, cursor))
        return false;
    core::Frontier from = place_of(routed, source, cursor);
    Backlog backlog;
    return !captured || !count_batches(*captured, from, to, 1, backlog) || backlog.batches > 0 ||
           backlog.is_interrupted || !reaches_place(routed, source, from);
}

Reader::Reader(Oid source, const core::Frontier &from, const core::Frontier &to, ConsumerId routed, int64 max_batches)
    : source_{}, from_(place_of(routed, source, from)), to_(to), routed_(routed) {
    std::optional<Source> captured = drained_source(source, to);
    if (!captured)
        raise_history_lost(source, "Its capture, or the replication slot that it was captured from, is gone.");
    source_ = *captured;
    require_whole(count_batches(source_, from_, to, max_batches, backlog_, &kept_));
    if (backlog_.bytes > max_kept_bytes)
        for (std::string_view batch : std::exchange(kept_, {}))
            pfree(const_cast<char *>(batch.data()));
    if (backlog_.is_interrupted)
        raise_history_lost(source, "Its capture was interrupted.");
}

/// After each scan, because a consumer can be cut off in the middle of one.
void Reader::require_whole(bool is_intact) const {
    if (!is_intact)
        raise_history_lost(source_.relation, source_.is_logged
                                                 ? "Its change buffer is missing or was emptied."
                                                 : "Its change buffer is unlogged, and was emptied, as by a crash.");
    if (!reaches_place(routed_, source_.relation, from_))
        raise_history_lost(source_.relation, "Its change buffer does not reach back to the last refresh. That happens "
                                             "to a table that falls further behind than trickle.max_retention allows.");
}

const char *Reader::read(std::span<const Form_pg_attribute> columns, Sink sink, void *argument) const {
    const char *problem = nullptr;
    MemoryContext scratch = pg::make_context("trickle batch");
    auto read_one = [&](auto bytes) {
        problem = pg::in_context(scratch, [&] { return read_batch(bytes(), columns, sink, argument); });
        MemoryContextReset(scratch);
        return problem == nullptr;
    };
    if (backlog_.bytes <= max_kept_bytes)
        for (int i = 0; i < kept_.size() && problem == nullptr; i++)
            read_one([&] { return kept_[i]; });
    else
        require_whole(each_batch(source_, from_, to_, [&](const SegmentScan &scan) {
            return scan.is_empty() || read_one([&] { return scan.batch(); });
        }));
    MemoryContextDelete(scratch);
    return problem;
}

} // namespace trickle::feed

/// All that a source's buffer holds for some subscriber. Null if that has been lost, or is locked.
TRICKLE_SQL_FUNCTION(trickle_retained) {
    using namespace trickle;
    using namespace trickle::feed;
    Oid source = PG_GETARG_OID(0);
    std::optional<core::Frontier> from = read_by_all(source);
    std::optional<Backlog> backlog = from && !is_buffer_locked(source)
                                         ? measure_backlog(source, *from, committed_frontier(GetActiveSnapshot()))
                                         : std::nullopt;
    if (!backlog)
        PG_RETURN_NULL();
    return pg::result_row(fcinfo, {Int64GetDatum(backlog->changes), Int64GetDatum(backlog->bytes)});
}
