#include "feed/remains.hpp"

#include "feed/capture.hpp"
#include "feed/janitor.hpp"
#include "feed/setup.hpp"
#include "pg/locks.hpp"

namespace trickle::feed {

namespace {

constexpr pg::Catalog catalog("remains");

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
    catalog.insert({oid, pg::file_number(table), UInt64GetDatum(capture_stamp(oid)), pg::text_array(names.span())});
    table_close(table, NoLock);
    source->wants_wal = source->method == Method::Wal;
    store_source(*source);
}

std::optional<Remains> find_remains(Oid table, Snapshot snapshot) {
    std::optional<pg::Row> row = catalog.find({table}, snapshot);
    if (!row)
        return std::nullopt;
    return Remains{row->oid(1), DatumGetUInt64((*row)[2]), pg::text_array_items((*row)[3])};
}

void remove_remains(Oid table) {
    catalog.remove({table});
}

} // namespace trickle::feed
