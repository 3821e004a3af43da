#include "feed/buffer.hpp"

#include "pg/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/roles.hpp"
#include "pg/values.hpp"

namespace trickle::feed {

namespace {

enum BufferColumn { xid_column = 1, flush_column, changes_column, written_at_column, batch_column };

/// The sentinel is filed under a transaction id that no transaction has.
constexpr core::Xid sentinel_xid = 1;

void insert_row(Relation buffer, core::Xid xid, uint64 flush, int changes, const bytea *batch) {
    Datum values[] = {UInt64GetDatum(xid), UInt64GetDatum(flush), Int32GetDatum(changes),
                      TimestampTzGetDatum(GetCurrentTimestamp()), PointerGetDatum(batch)};
    bool nulls[std::size(values)] = {};
    HeapTuple tuple = heap_form_tuple(RelationGetDescr(buffer), values, nulls);
    simple_heap_insert(buffer, tuple);

    // Every commit comes through here, so skip the executor: the index is on the first columns, as they are.
    static IndexInfo unused_by_btree;
    for (Oid index_oid : pg::oids(RelationGetIndexList(buffer))) {
        Relation index = index_open(index_oid, RowExclusiveLock);
        if (index->rd_index->indisready)
            index_insert(index, values, nulls, &tuple->t_self, buffer, UNIQUE_CHECK_NO, false, &unused_by_btree);
        index_close(index, NoLock);
    }
    heap_freetuple(tuple);
}

/// During a concurrent REINDEX, and after one that failed, the buffer has other indexes that must not be read.
Oid valid_index(Relation buffer) {
    for (Oid index : pg::oids(RelationGetIndexList(buffer)))
        if (get_index_isvalid(index))
            return index;
    return InvalidOid;
}

} // namespace

Oid create_buffer(Oid source) {
    List *columns =
        list_make5(pg::column_definition("xid", {XID8OID}), pg::column_definition("flush", {INT8OID}),
                   pg::column_definition("changes", {INT4OID}), pg::column_definition("written_at", {TIMESTAMPTZOID}),
                   pg::column_definition("batch", {BYTEAOID}));
    // Compressing batches, or moving them out of line, would cost writers more than it saves.
    List *options = list_make1(pg::storage_option("toast_tuple_target", psprintf("%zu", TOAST_TUPLE_TARGET_MAIN)));
    Oid buffer = pg::create_private_relation("buffer", source, DEPENDENCY_AUTO, columns, RELKIND_RELATION,
                                             pg::extension_owner(), options);
    pg::run_as_extension_owner([&] {
        const char *name = pg::qualified_name(buffer);
        pg::run_sql("ALTER TABLE %s ALTER batch SET STORAGE EXTERNAL, REPLICA IDENTITY FULL", name);
        pg::run_sql("CREATE INDEX ON %s (xid, flush)", name);
    });
    Relation table = table_open(buffer, RowExclusiveLock);
    insert_row(table, sentinel_xid, 0, 0, cstring_to_text(""));
    table_close(table, NoLock);
    return buffer;
}

bool is_buffer_intact(Oid buffer) {
    Relation table = try_table_open(buffer, AccessShareLock);
    if (table == nullptr)
        return false;
    bool indexed = OidIsValid(valid_index(table));
    table_close(table, NoLock);
    if (!indexed)
        return false;
    BufferScan scan(buffer, {.xmax = sentinel_xid}, {.xmax = sentinel_xid + 1});
    bool found = scan.next();
    scan.end();
    return found;
}

void write_batch(Oid buffer, uint64 flush, int changes, const bytea *batch) {
    Relation table = try_table_open(buffer, RowExclusiveLock);
    if (table == nullptr)
        return;
    insert_row(table, U64FromFullTransactionId(GetTopFullTransactionId()), flush, changes, batch);
    table_close(table, NoLock);
}

BufferScan::BufferScan(Oid buffer, const core::Frontier &from, const core::Frontier &to, LOCKMODE mode)
    : from_(from), to_(to), table_(table_open(buffer, mode)), index_(index_open(valid_index(table_), AccessShareLock)),
      // The frontiers decide what is visible. Unlike an MVCC snapshot, this one takes no predicate locks.
      scan_(pg::begin_index_scan(table_, index_, SnapshotSelf, 2)), row_(table_slot_create(table_, nullptr)) {
    core::Memory &memory = pg::arena();
    ranges_ = pg::call_core([&] { return core::candidates(from, to, memory); });
    start_range();
}

void BufferScan::start_range() {
    if (ranges_.empty())
        return;
    ScanKeyData keys[2];
    ScanKeyInit(&keys[0], xid_column, BTGreaterEqualStrategyNumber, F_XID8GE, UInt64GetDatum(ranges_[0].first));
    ScanKeyInit(&keys[1], xid_column, BTLessEqualStrategyNumber, F_XID8LE, UInt64GetDatum(ranges_[0].last));
    index_rescan(scan_, keys, 2, nullptr, 0);
}

bool BufferScan::next() {
    while (!ranges_.empty()) {
        CHECK_FOR_INTERRUPTS();
        if (!index_getnext_slot(scan_, ForwardScanDirection, row_)) {
            ranges_ = ranges_.subspan(1);
            start_range();
            continue;
        }
        slot_getallattrs(row_);
        core::Xid xid = DatumGetUInt64(column(xid_column));
        uint64 flush = DatumGetUInt64(column(flush_column));
        if (to_.covers(xid, flush) && !from_.covers(xid, flush))
            return true;
    }
    return false;
}

Datum BufferScan::column(int number) const {
    if (row_->tts_isnull[number - 1])
        ereport(ERROR, errcode(pg::feed_corrupt), errmsg("change batch is corrupt: it has a null column"),
                errhint("Call trickle.repair_stream_table() to rebuild the stream table."));
    return row_->tts_values[number - 1];
}

int BufferScan::changes() const {
    return DatumGetInt32(column(changes_column));
}

TimestampTz BufferScan::written_at() const {
    return DatumGetTimestampTz(column(written_at_column));
}

int64 BufferScan::size() const {
    return static_cast<int64>(toast_raw_datum_size(column(batch_column))) - VARHDRSZ;
}

std::string_view BufferScan::batch() const {
    return pg::payload(column(batch_column));
}

void BufferScan::remove() {
    simple_heap_delete(table_, &row_->tts_tid);
}

void BufferScan::end() {
    ExecDropSingleTupleTableSlot(row_);
    index_endscan(scan_);
    index_close(index_, NoLock);
    table_close(table_, NoLock);
}

} // namespace trickle::feed
