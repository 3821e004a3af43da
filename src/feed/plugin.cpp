#include "feed/plugin.hpp"

#include "feed/encode.hpp"
#include "feed/pending.hpp"
#include "pg/snapshots.hpp"

#pragma GCC visibility push(default)
extern "C" {
#include "replication/logical.h"
#include "replication/origin.h"
}
#pragma GCC visibility pop

namespace trickle::feed {

namespace {

/// Above any flush number of the writer's own. A transaction that refreshed and then wrote must not take the batches
/// that are decoded from it for ones that it has read.
constexpr uint64 first_decoded_flush = uint64{1} << 48;

/// A batch that the transaction being decoded is still adding to.
struct OpenBatch {
    Oid source;
    uint64 layout_serial;
    int changes;
    StringInfoData bytes;
};

struct Spooled {
    Oid source;
    Batch batch;
};

struct Spool {
    DecoderPost *post = nullptr;
    Sightings sightings;
    /// Each row is a Spooled and a bytea. It spills past work_mem.
    Tuplestorestate *rows = nullptr;
    TupleDesc row_type = nullptr;

    MemoryContext transaction_context = nullptr;
    MemoryContext change_context = nullptr;
    pg::Vector<OpenBatch> open;
    core::Xid xid = 0;
    uint64 last_flush = 0;
    TimestampTz committed_at = 0;
} spool;

void close_batch(const OpenBatch &open) {
    Spooled head{open.source, {spool.xid, ++spool.last_flush, open.changes, spool.committed_at, nullptr}};
    Datum values[] = {pg::varlena_datum({reinterpret_cast<const char *>(&head), sizeof head}),
                      PointerGetDatum(seal_batch(open.bytes))};
    bool nulls[std::size(values)] = {};
    tuplestore_putvalues(spool.rows, spool.row_type, values, nulls);
    spool.sightings.spooled_bytes += open.bytes.len;
    pfree(open.bytes.data);
}

void add_change(const Layout &layout, std::string_view change) {
    OpenBatch *open = std::ranges::find(spool.open, layout.source, &OpenBatch::source);
    bool is_new = open == spool.open.end();
    if (is_new || open->layout_serial != layout.serial || open->bytes.len + change.size() > inline_batch_size) {
        if (!is_new)
            close_batch(*open);
        pg::in_context(spool.transaction_context, [&] {
            OpenBatch fresh{layout.source, layout.serial, 0, start_batch(layout)};
            open = is_new ? &spool.open.push_back(fresh) : &(*open = fresh);
        });
    }
    appendBinaryStringInfoNT(&open->bytes, change.data(), static_cast<int>(change.size()));
    open->changes++;
}

/// The catalogs are those that the writer saw, so this is null exactly if triggers, or nothing, captured the change.
const Layout *decoded_layout(Relation table) {
    const Layout &layout = layout_of(table);
    return layout.method == Method::Wal && OidIsValid(layout.segment) ? &layout : nullptr;
}

struct DecodedRow {
    Datum *values = nullptr;
    bool *nulls = nullptr;

    DecodedRow(HeapTuple tuple, TupleDesc columns) {
        if (tuple == nullptr)
            return;
        values = pg::make_array<Datum>(columns->natts);
        nulls = pg::make_array<bool>(columns->natts);
        heap_deform_tuple(tuple, columns, values, nulls);
    }

    /// The WAL has only a pointer to a large value that the change left alone, and the value may be gone by now.
    bool lacks(const core::Column &column) const {
        int index = column.number - 1;
        return values && column.length == -1 && !nulls[index] &&
               VARATT_IS_EXTERNAL_ONDISK(DatumGetPointer(values[index]));
    }
};

void decode_row_change(const Layout &layout, Relation table, core::Operation operation, ReorderBufferChange *change) {
    TupleDesc columns = RelationGetDescr(table);
    DecodedRow old_row(pg::decoded_tuple(change->data.tp.oldtuple), columns);
    DecodedRow new_row(pg::decoded_tuple(change->data.tp.newtuple), columns);
    bool is_whole =
        core::has_new_row(operation) == (new_row.values != nullptr) &&
        (!core::has_old_row(operation) || (old_row.values && table->rd_rel->relreplident == REPLICA_IDENTITY_FULL));
    for (const core::Column &column : layout.columns) {
        if (is_whole && old_row.values && new_row.lacks(column))
            new_row.values[column.number - 1] = old_row.values[column.number - 1];
        is_whole = is_whole && !old_row.lacks(column) && !new_row.lacks(column);
    }
    if (is_whole)
        encode_change(layout, columns, operation, {old_row.values, old_row.nulls}, {new_row.values, new_row.nulls},
                      add_change);
    else
        encode_change(layout, columns, core::Operation::Incomplete, {}, {}, add_change);
}

template <class Work>
void with_change_memory(Work work) {
    CHECK_FOR_INTERRUPTS();
    spool.post->show_progress();
    pg::in_context(spool.change_context, work);
    MemoryContextReset(spool.change_context);
}

void on_startup(LogicalDecodingContext *, OutputPluginOptions *options, bool) {
    if (spool.post == nullptr)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("only the extension's own decoder can use the output plugin \"trickle\""),
                errhint("Call trickle.set_capture(), which manages the slot."));
    options->output_type = OUTPUT_PLUGIN_BINARY_OUTPUT;
}

void on_begin(LogicalDecodingContext *, ReorderBufferTXN *transaction) {
    spool.xid = pg::full_xid(transaction->xid);
    spool.last_flush = first_decoded_flush;
    spool.committed_at = transaction->xact_time.commit_time;
}

void on_change(LogicalDecodingContext *, ReorderBufferTXN *, Relation table, ReorderBufferChange *change) {
    core::Operation operation = change->action == REORDER_BUFFER_CHANGE_INSERT   ? core::Operation::Insert
                                : change->action == REORDER_BUFFER_CHANGE_UPDATE ? core::Operation::Update
                                                                                 : core::Operation::Delete;
    with_change_memory([&] {
        if (const Layout *layout = decoded_layout(table))
            decode_row_change(*layout, table, operation, change);
    });
}

void on_truncate(LogicalDecodingContext *, ReorderBufferTXN *, int count, Relation *tables, ReorderBufferChange *) {
    with_change_memory([&] {
        for (Relation table : std::span(tables, count))
            if (const Layout *layout = decoded_layout(table))
                encode_change(*layout, RelationGetDescr(table), core::Operation::Truncate, {}, {}, add_change);
    });
}

void on_commit(LogicalDecodingContext *, ReorderBufferTXN *transaction, XLogRecPtr) {
    with_change_memory([] { std::ranges::for_each(spool.open, close_batch); });
    spool.open = {};
    MemoryContextReset(spool.transaction_context);
    spool.sightings.any_commit = true;
    spool.sightings.catalog_change |= rbtxn_has_catalog_changes(transaction);
}

bool is_own_write(LogicalDecodingContext *, RepOriginId origin) {
    return origin == DoNotReplicateId;
}

} // namespace

Sightings &start_spool(DecoderPost &post) {
    spool.post = &post;
    spool.transaction_context = pg::make_context("trickle decoded transaction");
    spool.change_context = pg::make_context("trickle decoded change");
    spool.rows = tuplestore_begin_heap(false, true, work_mem);
    spool.row_type = CreateTemplateTupleDesc(2);
    TupleDescInitEntry(spool.row_type, 1, "head", BYTEAOID, -1, 0);
    TupleDescInitEntry(spool.row_type, 2, "batch", BYTEAOID, -1, 0);
    return spool.sightings;
}

void store_spool() {
    pg::Vector<Oid> sources, segments;
    TupleTableSlot *row = MakeSingleTupleTableSlot(spool.row_type, &TTSOpsMinimalTuple);
    while (tuplestore_gettupleslot(spool.rows, true, false, row)) {
        slot_getallattrs(row);
        Spooled head;
        memcpy(&head, pg::payload(row->tts_values[0]).data(), sizeof head);
        head.batch.bytes = reinterpret_cast<bytea *>(DatumGetPointer(row->tts_values[1]));
        int known = sources.intern(head.source);
        if (known == segments.size()) {
            std::optional<Source> source = find_source(head.source);
            segments.push_back(source ? source->active_segment : InvalidOid);
            note_change(head.source);
        }
        if (OidIsValid(segments[known]))
            with_change_memory([&] { write_batch(head.source, segments[known], head.batch); });
    }
    ExecDropSingleTupleTableSlot(row);
    tuplestore_clear(spool.rows);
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
