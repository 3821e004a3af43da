#include "feed/reader.hpp"

#include "core/batch.hpp"
#include "feed/buffer.hpp"
#include "pg/fence.hpp"
#include "pg/nodes.hpp"

namespace trickle::feed {

namespace {

Backlog count_batches(Oid buffer, const core::Frontier &from, const core::Frontier &to, int64 max_batches) {
    Backlog backlog;
    BufferScan scan(buffer, from, to);
    while (backlog.batches < max_batches && scan.next()) {
        backlog.batches++;
        backlog.changes += scan.changes();
        backlog.bytes += scan.size();
        backlog.oldest = std::min(backlog.oldest.value_or(DT_NOEND), scan.written_at());
    }
    scan.end();
    return backlog;
}

[[noreturn]] void raise_history_lost(Oid source, const char *detail) {
    ereport(ERROR, errcode(pg::history_lost), errmsg("changes to table \"%s\" have been lost", get_rel_name(source)),
            errdetail("%s", detail), errhint("Call trickle.repair_stream_table() to rebuild the stream table."));
    pg_unreachable();
}

/// Picks the wanted columns out of the rows of one batch.
class Projection {
  public:
    Projection(const core::BatchReader &batch, std::span<const Form_pg_attribute> wanted)
        : wanted_(wanted), stored_(pg::make_array<core::Value>(batch.column_count())),
          values_(pg::make_array<Datum>(wanted.size())), nulls_(pg::make_array<bool>(wanted.size())) {
        // Both lists are in order of column number.
        for (std::size_t i = 0; i < batch.column_count() && !is_complete(); i++) {
            core::Column column = batch.column(i);
            Form_pg_attribute next = wanted[positions_.size()];
            if (column.number == next->attnum && column.type == next->atttypid && column.length == next->attlen)
                positions_.push_back(i);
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

const char *read_batch(std::string_view bytes, std::span<const Form_pg_attribute> wanted, Reader::Sink sink,
                       void *argument) {
    core::BatchReader batch = pg::call_core([&] { return core::BatchReader(bytes); });
    Projection projection(batch, wanted);
    if (!projection.is_complete())
        return "was changed before all the columns needed were captured";
    while (!batch.at_end()) {
        core::Operation operation = pg::call_core([&] { return batch.read_operation(); });
        if (operation == core::Operation::Truncate)
            return "was truncated";
        if (operation == core::Operation::Oversized)
            return "had a change to a row too large to capture";
        if (core::has_old_row(operation))
            projection.pass_row(batch, -1, sink, argument);
        if (core::has_new_row(operation))
            projection.pass_row(batch, 1, sink, argument);
    }
    return nullptr;
}

} // namespace

std::optional<Backlog> measure_backlog(Oid source, const core::Frontier &from, const core::Frontier &to,
                                       int64 max_batches) {
    std::optional<Source> captured = find_source(source);
    if (!captured || !is_buffer_intact(captured->buffer))
        return std::nullopt;
    return count_batches(captured->buffer, from, to, max_batches);
}

Reader::Reader(Oid source, const core::Frontier &from, const core::Frontier &to)
    : source_(source), from_(from), to_(to) {
    std::optional<Source> captured = find_source(source);
    if (!captured || !is_buffer_intact(captured->buffer))
        raise_history_lost(source, "Its change buffer is missing or was emptied.");
    std::optional<core::Frontier> cleaned = find_cleaned_through(source);
    if (!cleaned || !from.includes(*cleaned))
        raise_history_lost(source, "Its change buffer does not reach back to the last refresh.");
    buffer_ = captured->buffer;
    backlog_ = count_batches(buffer_, from, to, INT64_MAX);
}

const char *Reader::read(const Bitmapset *columns, Sink sink, void *argument) const {
    Relation table = table_open(source_, AccessShareLock);
    pg::Vector<Form_pg_attribute> wanted;
    for (int column : pg::members(columns))
        wanted.push_back(TupleDescAttr(RelationGetDescr(table), column - 1));

    const char *problem = nullptr;
    MemoryContext scratch = pg::make_context("trickle batch");
    BufferScan scan(buffer_, from_, to_);
    while (problem == nullptr && scan.next()) {
        problem = pg::in_context(scratch, [&] { return read_batch(scan.batch(), wanted.span(), sink, argument); });
        MemoryContextReset(scratch);
    }
    scan.end();
    MemoryContextDelete(scratch);
    table_close(table, NoLock);
    return problem;
}

} // namespace trickle::feed

/// What a consumer has yet to read of a source; for consumer 0, all that the source's buffer holds.
TRICKLE_SQL_FUNCTION(trickle_backlog) {
    using namespace trickle;
    Oid source = PG_GETARG_OID(0);
    Oid consumer = PG_GETARG_OID(1);
    std::optional<core::Frontier> from =
        OidIsValid(consumer) ? feed::find_cursor(consumer) : feed::find_cleaned_through(source);
    std::optional<feed::Backlog> backlog =
        from ? feed::measure_backlog(source, *from, feed::committed_frontier(GetActiveSnapshot())) : std::nullopt;
    if (!backlog)
        PG_RETURN_NULL();
    return pg::result_row(fcinfo, {Int64GetDatum(backlog->batches), Int64GetDatum(backlog->changes),
                                   Int64GetDatum(backlog->bytes), backlog->oldest});
}
