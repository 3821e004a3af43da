#include "table/fresh/merge.hpp"

namespace trickle::table {

namespace {

/// The entries are sorted by their hash.
template <class Entry>
std::span<Entry> with_hash(pg::Vector<Entry> &entries, decltype(Entry::hash) hash) {
    return {std::ranges::lower_bound(entries, hash, {}, &Entry::hash),
            std::ranges::upper_bound(entries, hash, {}, &Entry::hash)};
}

} // namespace

Removals::Removals(const engine::Delta &change, const pg::Vector<int> &columns)
    : shape_(&change.shape()), columns_(columns) {
    for (engine::Delta::Cursor cursor(change); cursor.next();) {
        if (cursor.weight() > 0)
            continue;
        engine::RowBuffer copy(shape_->size());
        for (int column : columns)
            copy.set(column, castNode(Const, shape_->constant(column, cursor.row()))->constvalue,
                     cursor.row().nulls[column]);
        entries_.push_back({shape_->hash(copy, columns.span()), copy, -cursor.weight()});
        left_ -= cursor.weight();
    }
    std::ranges::sort(entries_, {}, &Entry::hash);
    has_composites_ =
        std::ranges::any_of(columns, [&](int column) { return type_is_rowtype(shape_->type(column).type); });
}

bool Removals::take(engine::Row row) {
    if (has_composites_) {
        engine::RowBuffer normal(shape_->size());
        shape_->normalize(row, normal.values, normal.nulls);
        row = normal;
    }
    for (Entry &entry : with_hash(entries_, shape_->hash(row, columns_.span())))
        if (entry.copies > 0 &&
            std::ranges::all_of(columns_, [&](int column) { return shape_->same_value(column, entry.row, row); })) {
            entry.copies--;
            left_--;
            return true;
        }
    return false;
}

void Additions::begin() {
    given_ = MakeSingleTupleTableSlot(columns_, &TTSOpsVirtual);
    returned_ = MakeSingleTupleTableSlot(columns_, &TTSOpsMinimalTuple);
    int count = list_length(keys_);
    if (count == 0) {
        unsorted_ = tuplestore_begin_heap(false, false, work_mem);
        return;
    }
    auto *numbers = pg::make_array<AttrNumber>(count);
    Oid *operators = pg::make_array<Oid>(count), *collations = pg::make_array<Oid>(count);
    bool *nulls_first = pg::make_array<bool>(count);
    order_ = pg::make_array<SortSupportData>(count);
    for (int i = 0; const List *key : pg::each<List>(keys_)) {
        SortSupportData &support = order_[i];
        support.ssup_cxt = CurrentMemoryContext;
        support.ssup_attno = numbers[i] = static_cast<AttrNumber>(list_nth_oid(key, 0) + 1);
        support.ssup_collation = collations[i] = list_nth_oid(key, 2);
        support.ssup_nulls_first = nulls_first[i] = list_nth_oid(key, 3) != 0;
        PrepareSortSupportFromOrderingOp(operators[i++] = list_nth_oid(key, 1), &support);
    }
    sorted_ = tuplesort_begin_heap(columns_, count, numbers, operators, collations, nulls_first, work_mem, nullptr,
                                   TUPLESORT_NONE);
}

void Additions::add(engine::Row row) {
    if (given_ == nullptr)
        begin();
    sorted_ ? tuplesort_puttupleslot(sorted_, row.store_in(given_))
            : tuplestore_puttupleslot(unsorted_, row.store_in(given_));
}

void Additions::finish() const {
    if (sorted_)
        tuplesort_performsort(sorted_);
}

TupleTableSlot *Additions::next() const {
    bool is_found = sorted_ ? tuplesort_gettupleslot(sorted_, true, false, returned_, nullptr)
                            : unsorted_ && tuplestore_gettupleslot(unsorted_, true, false, returned_);
    return is_found ? returned_ : nullptr;
}

bool Additions::is_before(TupleTableSlot *added, TupleTableSlot *other) const {
    for (SortSupportData &key : std::span(order_, list_length(keys_))) {
        engine::Row a = engine::Row::of(added), b = engine::Row::of(other);
        int column = key.ssup_attno - 1;
        if (int order = ApplySortComparator(a.values[column], a.nulls[column], b.values[column], b.nulls[column], &key))
            return order < 0;
    }
    return true;
}

void Additions::release() const {
    if (sorted_)
        tuplesort_end(sorted_);
    if (unsorted_)
        tuplestore_end(unsorted_);
}

ValueIndex::ValueIndex(const engine::Delta &delta, int column, const OpExpr *equality)
    : hash_value_(), collation_(equality->inputcollid) {
    Oid functions[2];
    get_op_hash_functions(equality->opno, &functions[0], &functions[1]);
    FmgrInfo hash_column;
    fmgr_info(functions[0], &hash_column);
    fmgr_info(functions[1], &hash_value_);
    uint32 number = 0;
    for (engine::Delta::Cursor cursor(delta); cursor.next(); number++)
        if (!cursor.row().nulls[column])
            entries_.push_back(
                {DatumGetUInt32(FunctionCall1Coll(&hash_column, collation_, cursor.row().values[column])), number});
    std::ranges::sort(entries_, {}, &Entry::hash);
}

std::span<const ValueIndex::Entry> ValueIndex::find(Datum value) {
    return with_hash(entries_, DatumGetUInt32(FunctionCall1Coll(&hash_value_, collation_, value)));
}

} // namespace trickle::table
