#include "relay/snapshot.hpp"

#include "feed/capture.hpp"
#include "feed/encode.hpp"
#include "feed/pending.hpp"
#include "feed/reader.hpp"
#include "feed/setup.hpp"
#include "pg/ddl.hpp"
#include "pg/locks.hpp"
#include "pg/progress.hpp"
#include "plan/family.hpp"
#include "relay/capture.hpp"
#include "relay/control.hpp"

namespace trickle::relay {

namespace {

constexpr pg::Catalog snapshots = control("snapshot");
constexpr pg::Catalog batches = control("snapshot_batch");

StoredSnapshot snapshot_from(const pg::Row &row) {
    return {row.oid(0),  row.int8(1), feed::frontier_from(row[2]), shape_from(row[3]), row.int8(4),
            row.int8(5), row.int8(6)};
}

/// The encoded row at hand. The sink of encode_change() takes no argument.
StringInfo encoded = nullptr;

void copy_rows(StoredSnapshot &stored, Oid leaf, Snapshot snapshot) {
    Relation table = table_open(leaf, AccessShareLock);
    pg::Vector<core::Column> columns;
    for (Form_pg_attribute column : pg::live_columns(table))
        columns.push_back({column->attnum, column->attlen, column->atttypid});
    feed::Layout layout{.source = leaf, .columns = columns};
    StringInfoData batch = feed::start_batch(layout);
    int header_size = batch.len;
    int64 written = stored.rows;
    auto write = [&] {
        if (stored.rows > written)
            batches.insert({stored.stream, Int64GetDatum(stored.id), Int64GetDatum(stored.rows),
                            Int64GetDatum(written + 1), leaf, PointerGetDatum(feed::seal_batch(batch))});
        stored.bytes += std::exchange(batch.len, header_size) - header_size;
        written = stored.rows;
    };

    encoded = makeStringInfo();
    TupleTableSlot *row = table_slot_create(table, nullptr);
    TableScanDesc scan = table_beginscan(table, snapshot, 0, nullptr);
    MemoryContext row_context = pg::make_context("trickle row");
    while (table_scan_getnextslot(scan, ForwardScanDirection, row)) {
        CHECK_FOR_INTERRUPTS();
        slot_getallattrs(row);
        pg::in_context(row_context, [&] {
            resetStringInfo(encoded);
            feed::encode_change(layout, RelationGetDescr(table), core::Operation::Insert, {},
                                {row->tts_values, row->tts_isnull},
                                [](const feed::Layout &, std::string_view change) { pg::append(encoded, change); });
            if (batch.len + encoded->len > feed::inline_batch_size)
                write();
        });
        appendBinaryStringInfo(&batch, encoded->data, encoded->len);
        pg::own_progress->rows = ++stored.rows;
        MemoryContextReset(row_context);
    }
    write();
    MemoryContextDelete(row_context);
    table_endscan(scan);
    ExecDropSingleTupleTableSlot(row);
    table_close(table, NoLock);
}

bool is_current(const StoredSnapshot &old, const StoredSnapshot &fresh) {
    return is_same_shape(old.shape, fresh.shape) && std::ranges::all_of(fresh.shape.leaves(), [&](Oid leaf) {
               std::optional<feed::Source> source = feed::find_source(leaf);
               // A mark is a batch with no changes.
               bool is_marked = false;
               return source && feed::capture_stamp(leaf) != 0 &&
                      !feed::has_backlog(leaf, old.frontier, fresh.frontier) &&
                      feed::each_batch(*source, old.frontier, fresh.frontier,
                                       [&](const feed::SegmentScan &batch) {
                                           return !(is_marked =
                                                        batch.flush() >= static_cast<uint64>(feed::Mark::Altered));
                                       }) &&
                      !is_marked;
           });
}

} // namespace

StoredSnapshot take_snapshot(const Stream &stream, const Selection &selection) {
    pg::begin_progress(pg::Progress::Work::Snapshot, stream.view);
    // The locks first, because neither TRUNCATE nor a rewrite leaves an older snapshot its rows.
    for (const Root &root : roots_of(stream))
        if (selection.choice_for(root.table)) {
            LockRelationOid(root.table, AccessShareLock);
            for (Oid leaf : pg::exists(root.table) ? plan::tables_of(root.table, true) : pg::Vector<Oid>())
                feed::require_captured(leaf);
        }
    CommandCounterIncrement();
    PushCopiedSnapshot(GetLatestSnapshot());
    StoredSnapshot fresh{.stream = stream.view,
                         .id = next_token(0),
                         .frontier = feed::current_frontier(),
                         .shape = selection.applied_to(present_shape(stream, GetActiveSnapshot())),
                         .taken_at = GetCurrentTimestamp()};
    pg::own_progress->steps = fresh.shape.leaves().size();
    pg::wait_point("snapshot_taken");

    std::optional<pg::Row> latest =
        snapshots.nearest({stream.view, Int64GetDatum(PG_INT64_MAX)}, BackwardScanDirection);
    if (latest && is_current(snapshot_from(*latest), fresh)) {
        fresh.id = latest->int8(1);
    } else {
        for (const Table &table : fresh.shape.tables)
            for (const Leaf &leaf : table.leaves) {
                pg::own_progress->step++;
                require_capturable(leaf.table);
                copy_rows(fresh, leaf.table, GetActiveSnapshot());
            }
        snapshots.insert({fresh.stream, Int64GetDatum(fresh.id), feed::frontier_datum(fresh.frontier),
                          shape_datum(fresh.shape), Int64GetDatum(fresh.rows), Int64GetDatum(fresh.bytes),
                          TimestampTzGetDatum(fresh.taken_at)});
    }
    PopActiveSnapshot();
    pg::end_progress();
    return fresh;
}

std::optional<StoredSnapshot> find_snapshot(Oid stream, int64 id) {
    std::optional<pg::Row> row = snapshots.find({stream, Int64GetDatum(id)});
    return row ? std::optional(snapshot_from(*row)) : std::nullopt;
}

std::optional<SnapshotBatch> find_snapshot_batch(const StoredSnapshot &snapshot, int64 number) {
    std::optional<pg::Row> row = batches.nearest({snapshot.stream, Int64GetDatum(snapshot.id), Int64GetDatum(number)});
    if (!row || row->int8(3) > number)
        return std::nullopt;
    SnapshotBatch batch{row->int8(3), {}};
    add_entries(row->oid(4), pg::payload((*row)[5]), batch.rows);
    return batch.first_row + batch.rows.size() - 1 == row->int8(2) ? std::optional(batch) : std::nullopt;
}

void remove_snapshots_except(Oid stream, std::span<const int64> ids) {
    for (const pg::Row &row : snapshots.select({stream}))
        if (std::ranges::count(ids, row.int8(1)) == 0) {
            batches.remove({stream, row[1]});
            snapshots.remove({stream, row[1]});
        }
}

} // namespace trickle::relay
