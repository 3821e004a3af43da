#include "relay/insertions/backfill.hpp"

#include "relay/delivery/snapshot.hpp"
#include "pg/session/locks.hpp"
#include "pg/trees/nodes.hpp"

extern "C" {
#include "catalog/pg_index.h"
}

namespace trickle::relay {

namespace {

constexpr int pieces_at_once = 4;
constexpr int64 max_piece_rows = 1000, max_piece_bytes = int64{1} << 20;

/// A whole and ordered index on the table's key. Null if the leaf has none.
Relation open_key_index(Relation leaf, const Table &table) {
    pg::Vector<AttrNumber> key;
    for (AttrNumber number : table.key)
        key.push_back(table.find_leaf(RelationGetRelid(leaf))
                          ->columns[static_cast<int>(table.find_column(number) - table.columns.begin())]);
    for (Oid candidate : pg::oids(RelationGetIndexList(leaf))) {
        Relation index =
            ConditionalLockRelationOid(candidate, AccessShareLock) ? index_open(candidate, NoLock) : nullptr;
        if (index == nullptr)
            return nullptr;
        const FormData_pg_index &form = *index->rd_index;
        if (index->rd_rel->relam == BTREE_AM_OID && form.indisunique && form.indisvalid && form.indimmediate &&
            RelationGetIndexPredicate(index) == NIL &&
            std::ranges::is_permutation(std::span(&form.indkey.values[0], form.indnkeyatts), key))
            return index;
        index_close(index, NoLock);
    }
    return nullptr;
}

/// The rows of a table in the order of a unique index, after a key.
class KeyScan {
  public:
    /// With no key, from the start.
    KeyScan(Relation table, Relation index, Snapshot snapshot, std::string_view after)
        : table_(table), index_(index), snapshot_(snapshot), row_(table_slot_create(table, nullptr)) {
        auto *next = const_cast<char *>(after.data());
        for (bool is_null; next < after.data() + after.size();)
            after_.push_back(datumRestore(&next, &is_null));
        begin(after_.size());
    }

    /// Null at the end.
    TupleTableSlot *next() {
        while (!index_getnext_slot(scan_, ForwardScanDirection, row_)) {
            if (width_ <= 1)
                return nullptr;
            index_endscan(scan_);
            begin(width_ - 1);
        }
        return row_;
    }

    /// Of the last row.
    std::string_view key() const {
        StringInfo bytes = makeStringInfo();
        for (int i = 0; i < IndexRelationGetNumberOfKeyAttributes(index_); i++) {
            Form_pg_attribute column = TupleDescAttr(RelationGetDescr(table_), index_->rd_index->indkey.values[i] - 1);
            bool is_null;
            Datum value = slot_getattr(row_, column->attnum, &is_null);
            value = column->attlen == -1 ? PointerGetDatum(PG_DETOAST_DATUM(value)) : value;
            int size = static_cast<int>(datumEstimateSpace(value, false, column->attbyval, column->attlen));
            appendStringInfoSpaces(bytes, size);
            char *place = bytes->data + bytes->len - size;
            datumSerialize(value, false, column->attbyval, column->attlen, &place);
        }
        return {bytes->data, static_cast<Size>(bytes->len)};
    }

    void end() {
        index_endscan(scan_);
        ExecDropSingleTupleTableSlot(row_);
    }

  private:
    /// On the rows whose key first differs from `after_` in this column, counting from 1, and follows it.
    void begin(int width) {
        auto *keys = pg::make_array<ScanKeyData>(width_ = width);
        for (int i = 0; i < width; i++) {
            int16 strategy = i < width - 1                              ? BTEqualStrategyNumber
                             : index_->rd_indoption[i] & INDOPTION_DESC ? BTLessStrategyNumber
                                                                        : BTGreaterStrategyNumber;
            Oid type = index_->rd_opcintype[i];
            ScanKeyEntryInitialize(
                &keys[i], 0, static_cast<AttrNumber>(i + 1), strategy, InvalidOid, index_->rd_indcollation[i],
                get_opcode(get_opfamily_member(index_->rd_opfamily[i], type, type, strategy)), after_[i]);
        }
        scan_ = pg::begin_index_scan(table_, index_, snapshot_, width);
        index_rescan(scan_, keys, width, nullptr, 0);
    }

    Relation table_;
    Relation index_;
    Snapshot snapshot_;
    TupleTableSlot *row_;
    pg::Vector<Datum> after_;
    IndexScanDesc scan_ = nullptr;
    int width_ = 0;
};

} // namespace

bool copy_pieces(Insertion &insertion, const Selection &selection, const Table &table, Snapshot snapshot,
                 LogWriter &log) {
    Relation leaf = table_open(insertion.leaf, NoLock), index = open_key_index(leaf, table);
    if (index == nullptr)
        return table_close(leaf, NoLock), false;
    // Another index may have another order.
    if (std::exchange(insertion.index, RelationGetRelid(index)) != RelationGetRelid(index))
        insertion.last_key = "";
    Table part = table;
    part.columns = table.columns.copy();
    part.leaves = {*table.find_leaf(insertion.leaf)};
    Shape shape = selected_part({{part}}, selection);

    KeyScan scan(leaf, index, snapshot, insertion.last_key);
    TupleTableSlot *row = scan.next();
    for (int pieces = 0; row && pieces < pieces_at_once; pieces++) {
        StoredSnapshot piece{.stream = insertion.stream,
                             .id = -log.append_empty(),
                             .frontier = {},
                             .shape = shape,
                             .taken_at = GetCurrentTimestamp(),
                             .group = insertion.group};
        RowCopier copier(piece, leaf);
        for (bool is_full = false; row && !is_full; row = scan.next()) {
            copier.add(row);
            if ((is_full = piece.rows == max_piece_rows || piece.bytes >= max_piece_bytes))
                insertion.last_key = scan.key();
        }
        copier.finish();
        store_snapshot_row(piece);
    }
    scan.end();
    index_close(index, NoLock);
    table_close(leaf, NoLock);
    pg::wait_point("backfill_copied");
    return row == nullptr;
}

} // namespace trickle::relay
