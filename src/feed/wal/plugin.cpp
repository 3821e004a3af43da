#include "feed/wal/plugin.hpp"

#include "feed/capture/encode.hpp"
#include "feed/capture/pending.hpp"
#include "pg/session/snapshots.hpp"

#pragma GCC visibility push(default)
extern "C" {
#include "storage/buffile.h"
#include "replication/logical.h"
#include "replication/origin.h"
}
#pragma GCC visibility pop

namespace trickle::feed {

namespace {

/// As the writer saw them.
struct Target {
    Oid source;
    Oid buffer;

    bool operator==(const Target &) const = default;
};

/// A batch that the transaction being decoded is still adding to.
struct OpenBatch {
    Target target;
    uint64 layout_serial;
    int changes;
    StringInfoData bytes;
};

struct Spooled {
    Target target;
    Batch batch;
    /// If not zero, the size of the batch, which is next in the file of large ones.
    Size large_size;
};

struct Spool {
    bool is_started = false;
    Sightings sightings = {};
    /// Each row is a Spooled and a bytea. It spills past work_mem.
    Tuplestorestate *rows = nullptr;
    TupleDesc row_type = nullptr;
    /// A row would be a second copy of these in memory. Null while there is none.
    BufFile *large_batches = nullptr;

    MemoryContext transaction_context = nullptr;
    MemoryContext change_context = nullptr;
    pg::Vector<OpenBatch> open = {};
    core::Xid xid = 0;
    uint64 last_flush = 0;
    Size run_bytes = 0;
    TimestampTz committed_at = 0;
    XLogRecPtr commit_end = InvalidXLogRecPtr;
} spool;

void add_to_spool(Target target, uint64 flush, int changes, const bytea *sealed) {
    Size large_size = sealed && VARSIZE(sealed) > max_run_bytes ? VARSIZE(sealed) : 0;
    if (large_size > 0) {
        if (spool.large_batches == nullptr) {
            // The file outlasts the transaction that is being decoded.
            ResourceOwner owner = std::exchange(CurrentResourceOwner, nullptr);
            spool.large_batches = pg::in_context(TopMemoryContext, [] { return BufFileCreateTemp(true); });
            CurrentResourceOwner = owner;
        }
        BufFileWrite(spool.large_batches, const_cast<bytea *>(sealed), large_size);
    }
    Spooled head{target, {spool.xid, flush, changes, spool.committed_at, spool.commit_end, nullptr}, large_size};
    Datum values[] = {pg::varlena_datum({reinterpret_cast<const char *>(&head), sizeof head}), PointerGetDatum(sealed)};
    bool nulls[] = {false, sealed == nullptr || large_size > 0};
    tuplestore_putvalues(spool.rows, spool.row_type, values, nulls);
}

void close_batch(const OpenBatch &open) {
    const bytea *sealed = seal_batch(open.bytes);
    add_to_spool(open.target, ++spool.last_flush, open.changes, sealed);
    spool.sightings.spooled_bytes += open.bytes.len;
    if (!is_in_place(sealed, open.bytes))
        pfree(const_cast<bytea *>(sealed));
    pfree(open.bytes.data);
}

void add_change(const Layout &layout, const EncodedChange &change) {
    if (change.is_void())
        return;
    Target target{layout.source, layout.buffer};
    OpenBatch *open = std::ranges::find(spool.open, target, &OpenBatch::target);
    bool is_new = open == spool.open.end();
    if (is_new || open->layout_serial != layout.serial || open->bytes.len + change.size() > inline_batch_size) {
        if (!is_new)
            close_batch(*open);
        pg::in_context(spool.transaction_context, [&] {
            OpenBatch fresh{target, layout.serial, 0, start_batch(layout)};
            open = is_new ? &spool.open.push_back(fresh) : &(*open = fresh);
        });
    }
    change.append_to(&open->bytes);
    open->changes++;
    spool.run_bytes += change.size();
}

void end_run() {
    std::ranges::for_each(spool.open, close_batch);
    spool.open = {};
    MemoryContextReset(spool.transaction_context);
    spool.last_flush = start_of_next_run(spool.last_flush);
    spool.run_bytes = 0;
}

/// The catalogs are those that the writer saw, so this is null exactly if triggers, or nothing, captured the change.
const Layout *decoded_layout(Relation table) {
    const Layout &layout = layout_of(table);
    return layout.method == Method::Wal && OidIsValid(layout.segment) ? &layout : nullptr;
}

struct DecodedRow {
    int count;
    Datum *values = nullptr;
    bool *nulls = nullptr;
    core::Gap *gaps = nullptr;

    /// With no tuple, it is a row of nulls.
    DecodedRow(bool is_needed, HeapTuple tuple, TupleDesc columns) : count(columns->natts) {
        if (!is_needed)
            return;
        values = pg::make_array<Datum>(count);
        nulls = pg::make_array<bool>(count);
        if (tuple)
            heap_deform_tuple(tuple, columns, values, nulls);
        else
            std::fill_n(nulls, count, true);
    }

    /// The WAL has only a pointer to a large value that the change left alone, and the value may be gone by now.
    bool lacks(const core::Column &column) const {
        int index = column.number - 1;
        return values && column.length == -1 && !nulls[index] &&
               VARATT_IS_EXTERNAL_ONDISK(DatumGetPointer(values[index]));
    }

    void add_gap(int index, core::Gap gap) {
        if (gaps == nullptr)
            gaps = pg::make_array<core::Gap>(count);
        gaps[index] = gap;
    }

    RowView view() const { return {values, nulls, gaps}; }
};

void decode_row_change(const Layout &layout, Relation table, core::Operation operation, ReorderBufferChange *change) {
    TupleDesc columns = RelationGetDescr(table);
    HeapTuple old_tuple = pg::decoded_tuple(change->data.tp.oldtuple);
    DecodedRow old_row(core::has_old_row(operation), old_tuple, columns);
    DecodedRow new_row(core::has_new_row(operation), pg::decoded_tuple(change->data.tp.newtuple), columns);
    bool has_whole_old_row = old_tuple && table->rd_rel->relreplident == REPLICA_IDENTITY_FULL;
    Bitmapset *identity = old_row.values && !has_whole_old_row ? RelationGetIdentityKeyBitmap(table) : nullptr;
    for (const core::Column &column : layout.columns) {
        if (column.number < 0 || column.length == 0)
            continue;
        int index = column.number - 1;
        bool is_identity = bms_is_member(column.number - FirstLowInvalidHeapAttributeNumber, identity);
        // An update logs the old identity only if it changes it.
        if (is_identity && old_tuple == nullptr && new_row.values) {
            old_row.values[index] = new_row.values[index];
            old_row.nulls[index] = new_row.nulls[index];
        }
        bool has_old = (has_whole_old_row || (is_identity && !old_row.nulls[index])) && !old_row.lacks(column);
        if (old_row.values && !has_old)
            old_row.add_gap(index, core::Gap::OldUnavailable);
        if (new_row.lacks(column) && has_old)
            new_row.values[index] = old_row.values[index];
        else if (new_row.lacks(column))
            new_row.add_gap(index, core::Gap::UnchangedToast);
    }
    add_change(layout, {layout, columns, operation, old_row.view(), new_row.view()});
}

template <class Work>
void with_change_memory(Work work) {
    CHECK_FOR_INTERRUPTS();
    worker::show_progress();
    pg::in_context(spool.change_context, work);
    MemoryContextReset(spool.change_context);
}

void on_startup(LogicalDecodingContext *, OutputPluginOptions *options, bool) {
    if (!spool.is_started)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("only the extension's own decoder can use the output plugin \"trickle\""),
                errhint("Call trickle.set_capture(), which manages the slot."));
    options->output_type = OUTPUT_PLUGIN_BINARY_OUTPUT;
}

void on_begin(LogicalDecodingContext *, ReorderBufferTXN *transaction) {
    spool.xid = pg::full_xid(transaction->xid);
    spool.last_flush = first_decoded_flush;
    spool.committed_at = transaction->xact_time.commit_time;
    spool.commit_end = transaction->end_lsn;
    restart_sequence();
}

void on_change(LogicalDecodingContext *, ReorderBufferTXN *, Relation table, ReorderBufferChange *change) {
    core::Operation operation = change->action == REORDER_BUFFER_CHANGE_INSERT   ? core::Operation::Insert
                                : change->action == REORDER_BUFFER_CHANGE_UPDATE ? core::Operation::Update
                                                                                 : core::Operation::Delete;
    place_sequence(change->lsn);
    with_change_memory([&] {
        if (const Layout *layout = decoded_layout(table))
            decode_row_change(*layout, table, operation, change);
        if (spool.run_bytes > max_run_bytes)
            end_run();
    });
}

void on_truncate(LogicalDecodingContext *, ReorderBufferTXN *, int count, Relation *tables,
                 ReorderBufferChange *change) {
    place_sequence(change->lsn);
    with_change_memory([&] {
        for (Relation table : std::span(tables, count))
            if (const Layout *layout = decoded_layout(table))
                add_change(*layout, {*layout, RelationGetDescr(table), core::Operation::Truncate, {}, {}});
    });
}

void on_commit(LogicalDecodingContext *decoding, ReorderBufferTXN *transaction, XLogRecPtr) {
    if ((XLogRecGetInfo(decoding->reader) & XLOG_XACT_OPMASK) == XLOG_XACT_COMMIT_PREPARED)
        for (const OpenBatch &open : spool.open)
            with_change_memory([&] { add_to_spool(open.target, prepared_flush, 0, nullptr); });
    with_change_memory(end_run);
    spool.sightings.any_commit = true;
    spool.sightings.catalog_change |= rbtxn_has_catalog_changes(transaction);
}

bool is_own_write(LogicalDecodingContext *, RepOriginId origin) {
    return origin == DoNotReplicateId;
}

/// Empty if that buffer is gone. Whoever reads a later one has started from rows that include this writer's.
std::optional<Source> find_target(Target target, core::Xid writer) {
    auto find = [&] {
        std::optional<Source> source = find_source(target.source);
        return source && source->segments.contains(target.buffer) ? source : std::nullopt;
    };
    if (std::optional<Source> source = find())
        return source;
    // The writer may have made it. A commit is in the WAL before anyone sees it, and long before if a standby is slow.
    XactLockTableWait(static_cast<TransactionId>(writer), nullptr, nullptr, XLTW_None);
    return find();
}

} // namespace

Sightings &start_spool() {
    spool = {.is_started = true};
    spool.transaction_context = pg::make_context("trickle decoded transaction");
    spool.change_context = pg::make_context("trickle decoded change");
    spool.rows = tuplestore_begin_heap(false, true, work_mem);
    spool.row_type = CreateTemplateTupleDesc(2);
    TupleDescInitEntry(spool.row_type, 1, "head", BYTEAOID, -1, 0);
    TupleDescInitEntry(spool.row_type, 2, "batch", BYTEAOID, -1, 0);
    return spool.sightings;
}

void store_spool() {
    pg::Vector<Target> targets;
    pg::Vector<Oid> segments;
    TupleTableSlot *row = MakeSingleTupleTableSlot(spool.row_type, &TTSOpsMinimalTuple);
    if (spool.large_batches)
        BufFileSeek(spool.large_batches, 0, 0, SEEK_SET);
    while (tuplestore_gettupleslot(spool.rows, true, false, row)) {
        slot_getallattrs(row);
        Spooled head;
        memcpy(&head, pg::payload(row->tts_values[0]).data(), sizeof head);
        head.batch.bytes =
            row->tts_isnull[1] ? nullptr : reinterpret_cast<bytea *>(DatumGetPointer(row->tts_values[1]));
        int known = targets.intern(head.target);
        if (known == segments.size()) {
            std::optional<Source> source = find_target(head.target, head.batch.xid);
            segments.push_back(source ? source->active_segment : InvalidOid);
            note_change(head.target.source, source && source->is_ordered);
        }
        with_change_memory([&] {
            if (head.large_size > 0) {
                char *bytes = static_cast<char *>(palloc(batch_lead + head.large_size)) + batch_lead;
                if (BufFileRead(spool.large_batches, bytes, head.large_size) != head.large_size)
                    elog(ERROR, "the file of decoded changes ends early");
                head.batch.bytes = reinterpret_cast<bytea *>(bytes);
                head.batch.has_lead = true;
            }
            if (OidIsValid(segments[known]))
                write_batch(head.target.source, segments[known], head.batch);
        });
    }
    ExecDropSingleTupleTableSlot(row);
    tuplestore_clear(spool.rows);
    if (BufFile *file = std::exchange(spool.large_batches, nullptr))
        BufFileClose(file);
}

} // namespace trickle::feed

extern "C" PGDLLEXPORT void _PG_output_plugin_init(OutputPluginCallbacks *callbacks) {
    using namespace trickle::feed;
    callbacks->startup_cb = on_startup;
    callbacks->begin_cb = on_begin;
    callbacks->change_cb = on_change;
    callbacks->truncate_cb = on_truncate;
    callbacks->commit_cb = on_commit;
    callbacks->filter_by_origin_cb = is_own_write;
}
