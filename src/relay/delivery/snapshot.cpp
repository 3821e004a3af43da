#include "relay/delivery/snapshot.hpp"

#include "feed/capture/capture.hpp"
#include "feed/capture/encode.hpp"
#include "feed/capture/pending.hpp"
#include "feed/buffers/reader.hpp"
#include "feed/capture/setup.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/progress.hpp"
#include "plan/dependencies/relations.hpp"
#include "relay/streams/capture.hpp"
#include "relay/control.hpp"
#include "relay/streams/columns.hpp"
#include "relay/log/log.hpp"
#include "relay/log/worker.hpp"

namespace trickle::relay {

namespace {

struct StoredBatch {
    Oid stream;
    int64 snapshot;
    int64 last_row;
    int64 first_row;
    Oid source;
    Datum batch;
};

const ControlTable<StoredSnapshot> snapshots("snapshot", [](StoredSnapshot &row, pg::Columns &column) {
    column("stream", row.stream);
    column("id", row.id);
    column("frontier", row.frontier);
    column("tables", row.shape);
    column("row_count", row.rows);
    column("bytes", row.bytes);
    column("taken_at", row.taken_at, TIMESTAMPTZOID);
    column("group_id", row.group);
});

const ControlTable<StoredBatch> batches("snapshot_batch", [](StoredBatch &row, pg::Columns &column) {
    column("stream", row.stream);
    column("snapshot_id", row.snapshot);
    column("last_row", row.last_row);
    column("first_row", row.first_row);
    column("source", row.source);
    column("batch", row.batch, BYTEAOID);
});

void copy_rows(StoredSnapshot &stored, Oid leaf, Snapshot snapshot) {
    Relation table = table_open(leaf, AccessShareLock);
    RowCopier copier(stored, table);
    TupleTableSlot *row = table_slot_create(table, nullptr);
    TableScanDesc scan = table_beginscan(table, snapshot, 0, nullptr);
    while (table_scan_getnextslot(scan, ForwardScanDirection, row)) {
        copier.add(row);
        pg::own_progress->rows = stored.rows;
    }
    copier.finish();
    table_endscan(scan);
    ExecDropSingleTupleTableSlot(row);
    table_close(table, NoLock);
}

bool is_current(const StoredSnapshot &old, const StoredSnapshot &fresh) {
    return fresh.frontier.includes(old.frontier) && is_same_shape(old.shape, fresh.shape) &&
           std::ranges::all_of(fresh.shape.leaves(), [&](Oid leaf) {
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

/// The locks come first, because neither TRUNCATE nor a rewrite leaves an older snapshot its rows.
pg::Vector<Oid> lock_leaves(const Stream &stream, const Selection &selection) {
    pg::Vector<Oid> leaves;
    for (const Root &root : roots_of(stream))
        if (selection.choice_for(root.table)) {
            LockRelationOid(root.table, AccessShareLock);
            leaves.append(pg::exists(root.table) ? plan::tables_of(root.table, true) : pg::Vector<Oid>());
        }
    return leaves;
}

/// Under the active snapshot, which shows what the frontier covers.
StoredSnapshot store_snapshot(const Stream &stream, const Selection &selection, const core::Frontier &frontier) {
    StoredSnapshot fresh{.stream = stream.view,
                         .id = pg::next_token(0),
                         .frontier = frontier,
                         .shape = selected_part(present_shape(stream, GetActiveSnapshot()), selection),
                         .taken_at = GetCurrentTimestamp()};
    pg::own_progress->steps += fresh.shape.leaves().size();
    pg::wait_point("snapshot_taken");

    if (std::optional<StoredSnapshot> latest = snapshots.at_most({stream.view, PG_INT64_MAX});
        latest && !OidIsValid(latest->group) && is_current(*latest, fresh)) {
        fresh.id = latest->id;
    } else {
        for (const Table &table : fresh.shape.tables)
            for (const Leaf &leaf : table.leaves) {
                pg::own_progress->step++;
                require_capturable(leaf.table);
                copy_rows(fresh, leaf.table, GetActiveSnapshot());
            }
        snapshots.insert(fresh);
    }
    return fresh;
}

struct Cut {
    int64 position = 0;
    core::Frontier frontier = {};
};

/// One that the relay has made after this position, and after all that `earliest` covers.
std::optional<Cut> find_cut(Oid stream, int64 &after, const core::Frontier &earliest) {
    while (std::optional<Envelope> envelope = find_envelope(stream, after + 1)) {
        after = envelope->last;
        const core::Transaction &last = envelope->open().back();
        if (std::optional<core::Frontier> frontier =
                last.places.empty() && last.head.commit_lsn == cut_lsn ? frontier_after(stream, after) : std::nullopt;
            frontier && frontier->sees_all_of(earliest))
            return Cut{after, *frontier};
    }
    return std::nullopt;
}

} // namespace

Shape selected_part(const Shape &whole, const Selection &selection) {
    Shape shape = selection.applied_to(whole);
    for (Table &table : shape.tables)
        for (Choice choice = selection.choice_for(table.root).value_or(Choice{}); Column & column : table.columns)
            column.is_published &= choice.uses(table, column);
    return shape;
}

RowCopier::RowCopier(StoredSnapshot &stored, Relation leaf)
    : stored_(stored), leaf_(leaf), layout_{.source = RelationGetRelid(leaf)}, written_(stored.rows) {
    const Table &table = *stored.shape.table_of(layout_.source);
    feed::describe_for_streams(layout_, leaf, unpublished_in(table, *table.find_leaf(layout_.source)));
    batch_ = feed::start_batch(layout_);
    header_size_ = batch_.len;
}

void RowCopier::write() {
    if (stored_.rows > written_)
        batches.insert({stored_.stream, stored_.id, stored_.rows, written_ + 1, layout_.source,
                        PointerGetDatum(feed::seal_batch(batch_))});
    stored_.bytes += std::exchange(batch_.len, header_size_) - header_size_;
    written_ = stored_.rows;
}

void RowCopier::add(TupleTableSlot *row) {
    CHECK_FOR_INTERRUPTS();
    slot_getallattrs(row);
    pg::in_context(row_context_, [&] {
        feed::EncodedChange change(layout_, RelationGetDescr(leaf_), core::Operation::Insert, {},
                                   {row->tts_values, row->tts_isnull});
        if (batch_.len + change.size() > feed::inline_batch_size)
            write();
        change.append_to(&batch_);
    });
    stored_.rows++;
    MemoryContextReset(row_context_);
}

void RowCopier::finish() {
    write();
    MemoryContextDelete(row_context_);
}

int64 copy_next_batch(int64 from, int64 after, StoredSnapshot &to) {
    StoredBatch next = batches.at_least({to.stream, from, after + 1}).value_or(StoredBatch{});
    if (next.first_row != after + 1)
        ereport(ERROR, errcode(pg::feed_corrupt), errmsg("a stored snapshot lacks some of its rows"));
    int64 first = to.rows + 1;
    to.rows += next.last_row - after;
    to.bytes += static_cast<int64>(pg::payload(next.batch).size());
    batches.insert({to.stream, to.id, to.rows, first, next.source, next.batch});
    return next.last_row;
}

void store_snapshot_row(const StoredSnapshot &stored) {
    snapshots.insert(stored);
}

StoredSnapshot take_snapshot(const Stream &stream, const Selection &selection) {
    pg::begin_progress(pg::Progress::Work::Snapshot, stream.view);
    std::ranges::for_each(lock_leaves(stream, selection), feed::require_captured);
    CommandCounterIncrement();
    PushCopiedSnapshot(GetLatestSnapshot());
    StoredSnapshot stored = store_snapshot(stream, selection, feed::current_frontier());
    pg::end_progress();
    PopActiveSnapshot();
    return stored;
}

PlacedSnapshots take_placed_snapshots(const Stream &stream, std::span<const Selection> selections) {
    pg::begin_progress(pg::Progress::Work::Snapshot, stream.view);
    bool is_in_the_way = pg::is_locked(pg::Lock::Order, stream.view, ExclusiveLock);
    for (const Selection &selection : selections)
        for (Oid leaf : lock_leaves(stream, selection)) {
            Relation table = table_open(leaf, NoLock);
            is_in_the_way |= pg::has_new_file(table);
            table_close(table, NoLock);
        }
    if (is_in_the_way)
        ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
                errmsg("cannot take a snapshot of stream \"%s\" behind its backlog in this transaction", stream.name()),
                errdetail("The transaction has altered the stream, or truncated or rewritten one of its tables."),
                errhint("Commit first."));

    // It keeps vacuum from the rows that any later snapshot shows.
    Snapshot earliest = RegisterSnapshot(GetLatestSnapshot());
    core::Frontier seen = feed::committed_frontier(earliest);
    int64 after = get_progress(stream.view).head;
    std::optional<Cut> cut;
    if (!ask_relay(pg::Lock::Cut, stream.view, [&] { return (cut = find_cut(stream.view, after, seen)).has_value(); }))
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("could not get a position for a snapshot of stream \"%s\"", stream.name()),
                errdetail("The relay has made no progress for 10 seconds."),
                errhint("Look at trickle.health(), and try again."));
    Cut found = cut.value_or(Cut{});
    feed::push_snapshot_of(found.frontier, earliest);
    pg::Vector<int64> ids;
    for (const Selection &selection : selections)
        ids.push_back(store_snapshot(stream, selection, found.frontier).id);
    pg::end_progress();
    PopActiveSnapshot();
    UnregisterSnapshot(earliest);
    return {ids, found.position};
}

std::optional<StoredSnapshot> find_snapshot(Oid stream, int64 id) {
    return snapshots.find({stream, id});
}

std::optional<StoredSnapshot> find_piece(const Group &group, int64 position) {
    std::optional<StoredSnapshot> piece = find_snapshot(group.stream, -position);
    return piece && piece->group == group.id ? piece : std::nullopt;
}

std::optional<SnapshotBatch> find_snapshot_batch(const StoredSnapshot &snapshot, int64 number) {
    std::optional<StoredBatch> row = batches.at_least({snapshot.stream, snapshot.id, number});
    if (!row || row->first_row > number)
        return std::nullopt;
    SnapshotBatch batch{row->first_row, {}};
    add_entries(row->source, pg::payload(row->batch), batch.rows);
    return batch.first_row + batch.rows.size() - 1 == row->last_row ? std::optional(batch) : std::nullopt;
}

pg::Vector<StoredSnapshot> snapshots_of(Oid stream) {
    return snapshots.select({stream});
}

void remove_snapshot(const StoredSnapshot &stored) {
    batches.remove({stored.stream, stored.id});
    snapshots.remove({stored.stream, stored.id});
}

} // namespace trickle::relay
