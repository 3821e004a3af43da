#include "feed/buffers/buffer.hpp"

#include "feed/consumers/janitor.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/session/roles.hpp"
#include "pg/values/values.hpp"
#include "pg/ddl/triggers.hpp"
#include "feed/buffers/writers.hpp"

namespace trickle::feed {

int durability = logged;

namespace {

enum BufferColumn { xid_column = 1, flush_column, changes_column, written_at_column, commit_lsn_column, batch_column };

/// Such a segment has the source as a further column after `changes`, where the others have padding.
bool has_source_column(Relation segment) {
    return RelationGetNumberOfAttributes(segment) > batch_column;
}

/// The sentinel is filed under a transaction id that no transaction has, and under no source.
constexpr core::Xid sentinel_xid = 1;

void insert_row(Relation buffer, Oid source, const Batch &batch) {
    bool is_copied = batch.bytes && !(batch.has_lead && VARSIZE(batch.bytes) > BLCKSZ);
    Datum values[] = {UInt64GetDatum(batch.xid),        UInt64GetDatum(batch.flush),
                      Int32GetDatum(batch.changes),     TimestampTzGetDatum(batch.written_at),
                      UInt64GetDatum(batch.commit_lsn), PointerGetDatum(is_copied ? batch.bytes : cstring_to_text("")),
                      ObjectIdGetDatum(source)};
    Datum keys[] = {ObjectIdGetDatum(source), values[0], values[1]};
    if (has_source_column(buffer))
        std::rotate(values + changes_column, values + batch_column, std::end(values));
    bool nulls[std::size(values)] = {};
    HeapTuple tuple = heap_form_tuple(RelationGetDescr(buffer), values, nulls);
    if (batch.bytes && !is_copied) {
        // The empty batch in its place takes one byte.
        if (tuple->t_len != batch_lead + 1)
            elog(ERROR, "the rows of a change buffer do not have the layout that they were made with");
        void *start = const_cast<char *>(reinterpret_cast<const char *>(batch.bytes)) - batch_lead;
        tuple->t_data = static_cast<HeapTupleHeader>(memcpy(start, tuple->t_data, batch_lead));
        tuple->t_len = batch_lead + VARSIZE(batch.bytes);
    }
    simple_heap_insert(buffer, tuple);

    // Every commit comes through here, so skip the executor.
    static IndexInfo unused_by_btree;
    for (Oid index_oid : pg::oids(RelationGetIndexList(buffer))) {
        Relation index = index_open(index_oid, RowExclusiveLock);
        if (index->rd_index->indisready)
            index_insert(index, keys + !has_source_column(buffer), nulls, &tuple->t_self, buffer, UNIQUE_CHECK_NO,
                         false, &unused_by_btree);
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

void add_sentinel(Oid segment) {
    Relation table = table_open(segment, RowExclusiveLock);
    insert_row(table, InvalidOid, {sentinel_xid, 0, 0, GetCurrentTimestamp(), InvalidXLogRecPtr, nullptr});
    table_close(table, NoLock);
}

constexpr const char *shared_prefix = "shared_buffer";

Oid create_table(Oid parent, bool is_logged, bool is_shared) {
    List *columns =
        list_make5(pg::column_definition("xid", {XID8OID}), pg::column_definition("flush", {INT8OID}),
                   pg::column_definition("changes", {INT4OID}), pg::column_definition("written_at", {TIMESTAMPTZOID}),
                   pg::column_definition("stamp", {PG_LSNOID}));
    columns = lappend(columns, pg::column_definition("batch", {BYTEAOID}));
    if (is_shared)
        columns = list_insert_nth(columns, changes_column, pg::column_definition("source", {OIDOID}));
    // Compressing batches, or moving them out of line, would cost writers more than it saves.
    List *options = list_make1(pg::storage_option("toast_tuple_target", psprintf("%zu", TOAST_TUPLE_TARGET_MAIN)));
    Oid segment = pg::create_private_table(is_shared ? shared_prefix : "buffer", parent, columns, pg::extension_owner(),
                                           options, is_logged);
    pg::run_as_extension_owner([&] {
        const char *name = pg::qualified_name(segment);
        pg::run_sql("ALTER TABLE %s ALTER batch SET STORAGE EXTERNAL", name);
        pg::run_sql("CREATE INDEX ON %s (%sxid, flush)", name, is_shared ? "source, " : "");
    });
    add_sentinel(segment);
    if (!pg::is_other_version())
        watch_segment(segment);
    return segment;
}

} // namespace

Oid create_segment(const Source &source) {
    return create_table(source.relation, source.is_logged, false);
}

Oid create_shared_segment(Oid parent) {
    return create_table(parent, true, true);
}

bool is_shared(Oid segment) {
    return get_attnum(segment, "source") != InvalidAttrNumber;
}

pg::Vector<Oid> shared_segments() {
    pg::Vector<Oid> found;
    Relation classes = table_open(RelationRelationId, AccessShareLock);
    ScanKeyData keys[2];
    ScanKeyInit(&keys[0], Anum_pg_class_relname, BTGreaterStrategyNumber, F_NAMEGT, CStringGetDatum(shared_prefix));
    ScanKeyInit(&keys[1], Anum_pg_class_relname, BTLessStrategyNumber, F_NAMELT,
                CStringGetDatum(psprintf("%s~", shared_prefix)));
    SysScanDesc scan = systable_beginscan(classes, ClassNameNspIndexId, true, nullptr, std::size(keys), keys);
    while (HeapTuple tuple = systable_getnext(scan))
        if (const auto &form = pg::form_of<FormData_pg_class>(tuple);
            form.relnamespace == pg::store_schema_oid() && form.relkind == RELKIND_RELATION)
            found.push_back(form.oid);
    systable_endscan(scan);
    table_close(classes, AccessShareLock);
    return found;
}

void remove_shared_batches(Oid source, Oid segment, const core::Frontier &through) {
    if (std::optional<SegmentScan> scan =
            is_shared(segment) ? SegmentScan::begin(source, segment, {}, through) : std::nullopt) {
        while (scan->next())
            scan->remove();
        scan->end();
    }
}

void watch_segment(Oid segment) {
    pg::create_trigger(segment, "note_damage", TRIGGER_TYPE_AFTER, TRIGGER_TYPE_DELETE, true);
}

void empty_segment(Oid segment) {
    pg::run_as_extension_owner([&] { pg::run_sql("TRUNCATE %s", pg::qualified_name(segment)); });
    add_sentinel(segment);
}

bool is_segment_spent(Oid source, Oid segment, const core::Frontier &cleaned) {
    // One that was damaged must keep showing it.
    std::optional<SegmentScan> scan = SegmentScan::begin(source, segment, cleaned, {.xmax = UINT64_MAX});
    if (!scan)
        return false;
    bool is_needed = scan->next();
    scan->end();
    return !is_needed;
}

bool is_buffer_intact(const Source &source) {
    return each_batch(source, {}, {}, [](SegmentScan &) { return true; });
}

void set_buffer_logged(Source &source, bool is_logged) {
    source.is_logged = is_logged;
    pg::run_as_extension_owner([&] {
        for (Oid segment : source.segments)
            pg::run_sql("ALTER TABLE %s SET %s", pg::qualified_name(segment), is_logged ? "LOGGED" : "UNLOGGED");
    });
}

void write_batch(Oid source, Oid segment, const Batch &batch) {
    if (!ConditionalLockRelationOid(segment, RowExclusiveLock)) {
        // Not into the buffer of a capture that has been made anew meanwhile.
        if (std::optional<Source> now = find_source(source); now && now->segments.contains(segment))
            segment = now->active_segment;
        LockRelationOid(segment, RowExclusiveLock);
    }
    Relation table = try_table_open(segment, NoLock);
    if (table == nullptr)
        return;
    note_batch(source, batch.xid);
    insert_row(table, source, batch);
    table_close(table, NoLock);
    count_written((batch.bytes ? VARSIZE_ANY(batch.bytes) : 0) + batch_overhead);
}

std::optional<SegmentScan> SegmentScan::begin(Oid source, Oid segment, const core::Frontier &from,
                                              const core::Frontier &to) {
    Relation table = try_table_open(segment, AccessShareLock);
    if (table == nullptr)
        return std::nullopt;
    // A standby has no files for an unlogged table.
    Oid index = RelationIsPermanent(table) || !RecoveryInProgress() ? valid_index(table) : InvalidOid;
    if (!OidIsValid(index)) {
        table_close(table, AccessShareLock);
        return std::nullopt;
    }
    SegmentScan scan(table, index);
    scan.start(InvalidOid, {.xmax = sentinel_xid}, {.xmax = sentinel_xid + 1});
    if (!scan.next()) {
        scan.end();
        return std::nullopt;
    }
    scan.start(source, from, to);
    return scan;
}

SegmentScan::SegmentScan(Relation table, Oid index)
    : table_(table), index_(index_open(index, AccessShareLock)), row_(table_slot_create(table_, nullptr)) {}

/// The first key is left for the source. The others name columns as the index of a private segment has them.
void SegmentScan::rescan(std::span<ScanKeyData> keys, bool wants_keys) {
    ScanKeyInit(keys.data(), 0, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(source_));
    if (has_source_column(table_))
        std::ranges::for_each(keys, [](ScanKeyData &key) { key.sk_attno++; });
    else
        keys = keys.subspan(1);
    int count = static_cast<int>(keys.size());
    if (scan_ && (scan_->numberOfKeys != count || scan_->xs_want_itup != wants_keys))
        index_endscan(std::exchange(scan_, nullptr));
    // The frontiers decide what is visible. Unlike an MVCC snapshot, this one takes no predicate locks.
    if (scan_ == nullptr)
        scan_ = pg::begin_index_scan(table_, index_, SnapshotSelf, count);
    scan_->xs_want_itup = wants_keys;
    index_rescan(scan_, keys.data(), count, nullptr, 0);
}

void SegmentScan::start(Oid source, const core::Frontier &from, const core::Frontier &to) {
    source_ = source;
    from_ = from;
    to_ = to;
    core::Memory &memory = pg::arena();
    ranges_ = pg::call_core([&] { return core::candidates(from, to, memory); });
    start_range();
}

void SegmentScan::start_range() {
    if (ranges_.empty())
        return;
    ScanKeyData keys[3];
    ScanKeyInit(&keys[1], xid_column, BTGreaterEqualStrategyNumber, F_XID8GE, UInt64GetDatum(ranges_[0].first));
    ScanKeyInit(&keys[2], xid_column, BTLessEqualStrategyNumber, F_XID8LE, UInt64GetDatum(ranges_[0].last));
    // Or a transaction that refreshes after each of its statements would go through all its batches each time.
    if (ranges_[0].first == from_.own_xid && from_.own_flush > 0) {
        ScanKeyInit(&keys[1], xid_column, BTEqualStrategyNumber, F_XID8EQ, UInt64GetDatum(from_.own_xid));
        ScanKeyInit(&keys[2], flush_column, BTGreaterStrategyNumber, F_INT8GT, UInt64GetDatum(from_.own_flush));
    }
    rescan(keys);
}

void SegmentScan::read_ahead(core::Xid from) {
    constexpr int max_entries = 512;
    ScanKeyData keys[2];
    ScanKeyInit(&keys[1], xid_column, BTGreaterEqualStrategyNumber, F_XID8GE, UInt64GetDatum(from));
    rescan(keys, true);
    ahead_.truncate(0);
    auto key = [&](int number) {
        bool is_null;
        return DatumGetUInt64(index_getattr(scan_->xs_itup, number, scan_->xs_itupdesc, &is_null));
    };
    while (ahead_.size() < max_entries && index_getnext_tid(scan_, ForwardScanDirection))
        ahead_.push_back({key(xid_column), key(flush_column), scan_->xs_heaptid});
    ahead_from_ = from;
    ahead_to_ = ahead_.size() < max_entries ? UINT64_MAX : ahead_.back().xid;
}

bool SegmentScan::next_read_ahead() {
    while (run_ && !run_->empty()) {
        IndexEntry entry = run_->front();
        run_ = run_->subspan(1);
        if (bool has_more = false;
            !table_index_fetch_tuple(scan_->xs_heapfetch, &entry.row, SnapshotSelf, row_, &has_more, nullptr))
            continue;
        slot_getallattrs(row_);
        // Vacuum may have given its place to another row since.
        if (xid() == entry.xid && flush() == entry.flush)
            return true;
    }
    return false;
}

void SegmentScan::seek(core::Xid xid, uint64 run) {
    // Commits come in a somewhat different order than their ids.
    constexpr core::Xid slack = 16;
    // A shared segment has other sources' rows under the same keys.
    if (std::exchange(is_in_run_, true) && xid > ahead_to_ && !has_source_column(table_))
        read_ahead(xid - std::min(xid, slack));
    run_.reset();
    if (xid >= ahead_from_ && xid < ahead_to_) {
        auto run_of = [](const IndexEntry &entry) { return std::pair(entry.xid, entry.flush >> run_shift); };
        run_.emplace(std::ranges::lower_bound(ahead_, std::pair(xid, run), {}, run_of),
                     std::ranges::upper_bound(ahead_, std::pair(xid, run), {}, run_of));
        return;
    }
    ScanKeyData keys[4];
    ScanKeyInit(&keys[1], xid_column, BTEqualStrategyNumber, F_XID8EQ, UInt64GetDatum(xid));
    ScanKeyInit(&keys[2], flush_column, BTGreaterEqualStrategyNumber, F_INT8GE, UInt64GetDatum(run << run_shift));
    ScanKeyInit(&keys[3], flush_column, BTLessStrategyNumber, F_INT8LT, UInt64GetDatum((run + 1) << run_shift));
    rescan(keys);
}

bool SegmentScan::next() {
    if (run_)
        return next_read_ahead();
    if (is_in_run_) {
        bool is_found = index_getnext_slot(scan_, ForwardScanDirection, row_);
        if (is_found)
            slot_getallattrs(row_);
        return is_found;
    }
    while (!ranges_.empty()) {
        CHECK_FOR_INTERRUPTS();
        if (!index_getnext_slot(scan_, ForwardScanDirection, row_)) {
            ranges_ = ranges_.subspan(1);
            start_range();
            continue;
        }
        slot_getallattrs(row_);
        if (to_.covers(xid(), flush()) && !from_.covers(xid(), flush()))
            return true;
    }
    return false;
}

Datum SegmentScan::column(int number) const {
    number += number > changes_column && has_source_column(table_);
    if (row_->tts_isnull[number - 1])
        ereport(ERROR, errcode(pg::feed_corrupt), errmsg("change batch is corrupt: it has a null column"),
                errhint("Call trickle.repair_stream_table() to rebuild the stream table."));
    return row_->tts_values[number - 1];
}

core::Xid SegmentScan::xid() const {
    return DatumGetUInt64(column(xid_column));
}

uint64 SegmentScan::flush() const {
    return DatumGetUInt64(column(flush_column));
}

XLogRecPtr SegmentScan::commit_lsn() const {
    return DatumGetUInt64(column(commit_lsn_column));
}

int SegmentScan::changes() const {
    return DatumGetInt32(column(changes_column));
}

TimestampTz SegmentScan::written_at() const {
    return DatumGetTimestampTz(column(written_at_column));
}

int64 SegmentScan::size() const {
    return static_cast<int64>(toast_raw_datum_size(column(batch_column))) - VARHDRSZ;
}

std::string_view SegmentScan::batch() const {
    return pg::payload(column(batch_column));
}

void SegmentScan::remove() {
    LockRelationOid(RelationGetRelid(table_), RowExclusiveLock);
    simple_heap_delete(table_, &row_->tts_tid);
}

void SegmentScan::end() {
    ExecDropSingleTupleTableSlot(row_);
    index_endscan(scan_);
    index_close(index_, AccessShareLock);
    table_close(table_, AccessShareLock);
}

/// Cleanup fires no trigger, so this is a DELETE in SQL. Taking the sentinel too makes it show.
TRICKLE_SQL_FUNCTION(trickle_note_damage) {
    auto *event = reinterpret_cast<TriggerData *>(fcinfo->context);
    if (!CALLED_AS_TRIGGER(fcinfo) || !event->tg_trigger->tgisinternal)
        ereport(ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
                errmsg("only the extension's own triggers can call this function"));
    if (std::optional<SegmentScan> scan = SegmentScan::begin(InvalidOid, RelationGetRelid(event->tg_relation),
                                                             {.xmax = sentinel_xid}, {.xmax = sentinel_xid + 1})) {
        while (scan->next())
            scan->remove();
        scan->end();
    }
    return PointerGetDatum(nullptr);
}

} // namespace trickle::feed
