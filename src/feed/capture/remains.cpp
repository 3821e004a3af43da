#include "feed/capture/remains.hpp"

#include "feed/capture/capture.hpp"
#include "feed/consumers/janitor.hpp"
#include "feed/capture/setup.hpp"
#include "pg/session/locks.hpp"

namespace trickle::feed {

namespace {

const pg::Catalog<Remains> remains("remains", [](Remains &row, pg::Columns &column) {
    column("source", row.table);
    column("file", row.file);
    column("capture_stamp", row.capture_stamp);
    column("column_names", row.column_names);
});

void record_as_deleted(Relation table) {
    Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
    TupleTableSlot *row = table_slot_create(table, nullptr);
    TableScanDesc scan = table_beginscan(table, snapshot, 0, nullptr);
    MemoryContext row_context = pg::make_context("trickle row");
    while (table_scan_getnextslot(scan, ForwardScanDirection, row)) {
        CHECK_FOR_INTERRUPTS();
        pg::in_context(row_context, [&] { record(table, core::Operation::Delete, row, nullptr); });
        MemoryContextReset(row_context);
    }
    MemoryContextDelete(row_context);
    table_endscan(scan);
    ExecDropSingleTupleTableSlot(row);
    UnregisterSnapshot(snapshot);
}

} // namespace

void leave_remains(Oid oid) {
    std::optional<Source> source = pg::try_lock(pg::Lock::Feed, oid, ShareLock) ? find_source(oid) : std::nullopt;
    if (!source || !is_working(*source) || pg::table_size(oid) > int64{max_retention} * 1024 / 4)
        return;
    Relation table = table_open(oid, NoLock);
    record_as_deleted(table);
    pg::Vector<const char *> names;
    for (int i = 0; i < RelationGetNumberOfAttributes(table); i++)
        names.push_back(NameStr(TupleDescAttr(RelationGetDescr(table), i)->attname));
    remains.insert({oid, pg::file_number(table), capture_stamp(oid), names});
    table_close(table, NoLock);
    source->wants_wal = source->method == Method::Wal;
    store_source(*source);
}

std::optional<Remains> find_remains(Oid table, Snapshot snapshot) {
    return remains.find({table}, snapshot);
}

void remove_remains(Oid table) {
    remains.remove({table});
}

} // namespace trickle::feed
