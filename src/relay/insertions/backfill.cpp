#include "relay/insertions/backfill.hpp"

#include "relay/delivery/snapshot.hpp"
#include "pg/session/locks.hpp"
#include "pg/trees/nodes.hpp"
#include "relay/groups/readers.hpp"

extern "C" {
#include "access/itup.h"
#include "catalog/partition.h"
#include "catalog/pg_index.h"
}

namespace trickle::relay {

namespace {

constexpr int pieces_at_once = 4;
constexpr int64 max_piece_rows = 1000, max_piece_bytes = int64{1} << 20;

/// Whether it is a whole and ordered index on the table's key.
bool is_on_key(Relation index, const Table &table) {
    const FormData_pg_index &form = *index->rd_index;
    pg::Vector<AttrNumber> key;
    for (AttrNumber number : table.key)
        key.push_back(table.find_leaf(form.indrelid)
                          ->columns[static_cast<int>(table.find_column(number) - table.columns.begin())]);
    return index->rd_rel->relam == BTREE_AM_OID && form.indisunique && form.indimmediate &&
           RelationGetIndexPredicate(index) == NIL &&
           std::ranges::is_permutation(std::span(&form.indkey.values[0], form.indnkeyatts), key);
}

/// The one on the key by which the group knows the rows. Null if the leaf has none.
Relation open_key_index(Relation leaf, const Table &table, const Group &group) {
    Oid of_sync = group.is_sync ? readers.key_index_of(group, table.root) : InvalidOid;
    for (Oid candidate : pg::oids(RelationGetIndexList(leaf))) {
        if (!ConditionalLockRelationOid(candidate, AccessShareLock))
            return nullptr;
        Relation index = index_open(candidate, NoLock);
        if (index->rd_index->indisvalid &&
            (group.is_sync ? candidate == of_sync || list_member_oid(get_partition_ancestors(candidate), of_sync)
                           : is_on_key(index, table)))
            return index;
        index_close(index, NoLock);
    }
    return nullptr;
}

/// The rows of a table in the order of a B-tree, after a key. That may have nulls, or be a stream table's hash.
class KeyScan {
  public:
    /// With no key, from the start.
    KeyScan(Relation table, Relation index, Snapshot snapshot, std::string_view after)
        : table_(table), index_(index), snapshot_(snapshot), row_(table_slot_create(table, nullptr)) {
        auto *next = const_cast<char *>(after.data());
        while (next < after.data() + after.size()) {
            NullableDatum &part = after_.push_back({});
            part.value = datumRestore(&next, &part.isnull);
        }
        begin(after_.size(), false);
    }

    /// Null at the end.
    TupleTableSlot *next() {
        while (!index_getnext_slot(scan_, ForwardScanDirection, row_)) {
            if (width_ == 0 || (width_ == 1 && is_at_nulls_))
                return nullptr;
            index_endscan(scan_);
            begin(width_ - is_at_nulls_, !is_at_nulls_);
        }
        return row_;
    }

    /// Of the last row.
    std::string_view key() const {
        StringInfo bytes = makeStringInfo();
        for (int i = 0; i < IndexRelationGetNumberOfKeyAttributes(index_); i++) {
            int number = index_->rd_index->indkey.values[i];
            Form_pg_attribute column = number != 0 ? TupleDescAttr(RelationGetDescr(table_), number - 1)
                                                   : TupleDescAttr(scan_->xs_itupdesc, i);
            bool is_null;
            Datum value = number != 0 ? slot_getattr(row_, number, &is_null)
                                      : index_getattr(scan_->xs_itup, i + 1, scan_->xs_itupdesc, &is_null);
            value = column->attlen == -1 && !is_null ? PointerGetDatum(PG_DETOAST_DATUM(value)) : value;
            int size = static_cast<int>(datumEstimateSpace(value, is_null, column->attbyval, column->attlen));
            appendStringInfoSpaces(bytes, size);
            char *place = bytes->data + bytes->len - size;
            datumSerialize(value, is_null, column->attbyval, column->attlen, &place);
        }
        return {bytes->data, static_cast<Size>(bytes->len)};
    }

    void end() {
        index_endscan(scan_);
        ExecDropSingleTupleTableSlot(row_);
    }

  private:
    /// On the rows whose key first differs from `after_` in this column, counting from 1, and follows it: those that
    /// have a value there, or those that have a null.
    void begin(int width, bool at_nulls) {
        auto *keys = pg::make_array<ScanKeyData>(width_ = width);
        is_at_nulls_ = at_nulls;
        for (int i = 0; i < width; i++) {
            int16 strategy = i < width - 1                              ? BTEqualStrategyNumber
                             : index_->rd_indoption[i] & INDOPTION_DESC ? BTLessStrategyNumber
                                                                        : BTGreaterStrategyNumber;
            Oid type = index_->rd_opcintype[i];
            ScanKeyEntryInitialize(&keys[i], flags_for(i), static_cast<AttrNumber>(i + 1), strategy, InvalidOid,
                                   index_->rd_indcollation[i],
                                   get_opcode(get_opfamily_member(index_->rd_opfamily[i], type, type, strategy)),
                                   after_[i].value);
        }
        scan_ = pg::begin_index_scan(table_, index_, snapshot_, width);
        scan_->xs_want_itup = true;
        index_rescan(scan_, keys, width, nullptr, 0);
    }

    /// SK_ISNULL alone finds nothing.
    int flags_for(int column) const {
        bool is_null = after_[column].isnull, nulls_lead = (index_->rd_indoption[column] & INDOPTION_NULLS_FIRST) != 0;
        if (column < width_ - 1)
            return is_null ? SK_ISNULL | SK_SEARCHNULL : 0;
        if (is_at_nulls_)
            return SK_ISNULL | (is_null || nulls_lead ? 0 : SK_SEARCHNULL);
        return is_null ? SK_ISNULL | (nulls_lead ? SK_SEARCHNOTNULL : 0) : 0;
    }

    Relation table_;
    Relation index_;
    Snapshot snapshot_;
    TupleTableSlot *row_;
    pg::Vector<NullableDatum> after_;
    IndexScanDesc scan_ = nullptr;
    int width_ = 0;
    bool is_at_nulls_ = false;
};

StoredSnapshot begin_piece(const Insertion &insertion, const Shape &shape, LogWriter &log) {
    return {.stream = insertion.stream,
            .id = -log.append_empty(),
            .frontier = {},
            .shape = shape,
            .taken_at = GetCurrentTimestamp(),
            .group = insertion.group};
}

bool is_full_piece(const StoredSnapshot &piece) {
    return piece.rows >= max_piece_rows || piece.bytes >= max_piece_bytes;
}

/// The table with the columns that it has now, by which its reader maps it, and the leaves that its stored rows are of.
Table with_leaves_of(const Table &earlier, Table table) {
    table.columns = table.columns.copy();
    table.leaves = earlier.leaves.copy();
    for (Leaf &leaf : table.leaves) {
        pg::Vector<AttrNumber> numbers = std::exchange(leaf.columns, {});
        for (const Column &column : table.columns) {
            const Column *was = earlier.find_column(column.number);
            leaf.columns.push_back(was ? numbers[static_cast<int>(was - earlier.columns.begin())] : AttrNumber{0});
        }
    }
    return table;
}

} // namespace

bool copy_pieces(Insertion &insertion, const Standing &standing, const Table &table, Snapshot snapshot,
                 LogWriter &log) {
    Relation leaf = table_open(insertion.leaf, NoLock), index = open_key_index(leaf, table, standing.group);
    if (index == nullptr)
        return table_close(leaf, NoLock), false;
    // Another index may have another order.
    if (std::exchange(insertion.index, RelationGetRelid(index)) != RelationGetRelid(index))
        insertion.last_key = "";
    Table part = table;
    part.columns = table.columns.copy();
    part.leaves = {*table.find_leaf(insertion.leaf)};
    Shape shape = selected_part({{part}}, standing.selection);

    KeyScan scan(leaf, index, snapshot, insertion.last_key);
    TupleTableSlot *row = scan.next();
    for (int pieces = 0; row && pieces < pieces_at_once; pieces++) {
        StoredSnapshot piece = begin_piece(insertion, shape, log);
        RowCopier copier(piece, leaf);
        // Rows that share a hash, or a null, go in one piece.
        for (bool is_full = false; row && (!is_full || scan.key() == insertion.last_key); row = scan.next()) {
            copier.add(row);
            if ((is_full = is_full_piece(piece)))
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

bool copy_stored_pieces(Insertion &insertion, const Standing &standing, const Table &table, LogWriter &log) {
    // It is gone only if the group has been cut off, and so gets a new one.
    std::optional<StoredSnapshot> stored = find_snapshot(insertion.stream, insertion.snapshot);
    if (!stored || stored->rows == 0)
        return true;
    int64 rows = stored->rows;
    Shape shape = selected_part({{with_leaves_of(stored->shape.tables[0], table)}}, standing.selection);
    for (int pieces = 0; insertion.copied_rows < rows && pieces < pieces_at_once; pieces++) {
        StoredSnapshot piece = begin_piece(insertion, shape, log);
        while (insertion.copied_rows < rows && !is_full_piece(piece))
            insertion.copied_rows = copy_next_batch(insertion.snapshot, insertion.copied_rows, piece);
        store_snapshot_row(piece);
    }
    pg::wait_point("backfill_copied");
    return insertion.copied_rows >= rows;
}

} // namespace trickle::relay
