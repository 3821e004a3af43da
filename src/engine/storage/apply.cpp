#include "engine/storage/apply.hpp"

#include "engine/storage/pairing.hpp"
#include "pg/fence.hpp"

namespace trickle::engine {

namespace {

/// The changes in the order of the locator's index, deletions first within a key.
/// Its tuples are the weight, the row, and the hash if the locator has one.
Tuplesortstate *sort_by_key(const Delta &delta, const Locator &locator, TupleDesc descriptor) {
    const RowShape &shape = delta.shape();
    pg::Vector<AttrNumber> numbers;
    for (int column : locator.is_hashed ? pg::Vector<int>{shape.size()} : locator.columns)
        numbers.push_back(static_cast<AttrNumber>(column + 2));
    numbers.push_back(1);
    pg::Vector<Oid> operators, collations;
    for (AttrNumber number : numbers) {
        operators.push_back(
            lookup_type_cache(TupleDescAttr(descriptor, number - 1)->atttypid, TYPECACHE_LT_OPR)->lt_opr);
        collations.push_back(TupleDescAttr(descriptor, number - 1)->attcollation);
    }
    Tuplesortstate *sort =
        tuplesort_begin_heap(descriptor, numbers.size(), numbers.begin(), operators.begin(), collations.begin(),
                             pg::make_array<bool>(numbers.size()), refresh_memory / 2, nullptr, TUPLESORT_NONE);

    TupleTableSlot *slot = MakeSingleTupleTableSlot(descriptor, &TTSOpsVirtual);
    for (Delta::Cursor cursor(delta); cursor.next();) {
        ExecClearTuple(slot);
        cursor.tuple().copy_to(slot->tts_values, slot->tts_isnull, shape.size() + 1);
        if (locator.is_hashed) {
            slot->tts_values[shape.size() + 1] = Int64GetDatum(shape.hash(cursor.row(), locator.columns.span()));
            slot->tts_isnull[shape.size() + 1] = false;
        }
        tuplesort_puttupleslot(sort, ExecStoreVirtualTuple(slot));
    }
    tuplesort_performsort(sort);
    return sort;
}

class Applier {
  public:
    Applier(const Locator &locator, TupleDesc descriptor)
        : locator_(locator), row_context_(pg::make_context("trickle row")), writer_(locator.table),
          lookup_(locator, writer_), held_(MakeSingleTupleTableSlot(descriptor, &TTSOpsMinimalTuple)),
          insertions_(tuplestore_begin_heap(false, false, refresh_memory / 4)),
          pairing_(locator, writer_, insertions_, held_) {}

    /// Takes the sorted changes one by one.
    void take(TupleTableSlot *change) {
        if (pairing_.is_by_locator() && !TTS_EMPTY(held_) && weight(change) == 1 && can_update(row(held_), change)) {
            each_stored(held_, [&](TupleTableSlot *stored) { writer_.update(stored, row(change)); });
            ExecClearTuple(held_);
            return;
        }
        remove_held();
        if (weight(change) > 0)
            tuplestore_puttupleslot(insertions_, change);
        else
            ExecCopySlot(held_, change);
    }

    RowCounts finish() {
        remove_held();
        lookup_.end();
        pairing_.write();
        // Rows are inserted last, so that triggers see a row go before another takes its place.
        tuplestore_rescan(insertions_);
        for (int i = 0; tuplestore_gettupleslot(insertions_, true, false, held_); i++)
            for (int64 copies = pairing_.is_update(i) ? 0 : weight(held_); copies > 0; copies--)
                for_one_row([&] { writer_.insert(row(held_)); });
        tuplestore_end(insertions_);
        return writer_.finish();
    }

  private:
    static int64 weight(TupleTableSlot *change) { return Row::of(change).weight(); }
    static Row row(TupleTableSlot *change) { return Row::of(change).after(1); }

    bool can_update(Row old_row, TupleTableSlot *change) const {
        return weight(held_) == -1 && std::ranges::all_of(locator_.columns, [&](int column) {
                   return writer_.shape().same_value(column, old_row, row(change));
               });
    }

    void remove_held() {
        if (!TTS_EMPTY(held_))
            each_stored(held_, [&](TupleTableSlot *stored) { pairing_.remove(stored); });
        ExecClearTuple(held_);
    }

    template <class Work>
    void for_one_row(Work work) {
        CHECK_FOR_INTERRUPTS();
        pg::in_context(row_context_, work);
        MemoryContextReset(row_context_);
    }

    /// Visits as many stored copies of the row as the deletion takes away.
    template <class Visit>
    void each_stored(TupleTableSlot *deletion, Visit visit) {
        Row wanted = row(deletion);
        lookup_.start(wanted, locator_.is_hashed ? DatumGetInt64(wanted.values[writer_.shape().size()]) : 0);
        int64 missing = -weight(deletion);
        while (missing > 0) {
            TupleTableSlot *stored = lookup_.next();
            if (stored == nullptr)
                raise_diverged(writer_.table());
            for_one_row([&] {
                if (writer_.shape().same(writer_.row_in(stored), wanted)) {
                    visit(stored);
                    missing--;
                }
            });
        }
    }

    const Locator &locator_;
    MemoryContext row_context_;
    Writer writer_;
    Lookup lookup_;
    /// A deletion that the next change may turn into an update.
    TupleTableSlot *held_;
    Tuplestorestate *insertions_;
    Pairing pairing_;
};

} // namespace

RowCounts apply(const Delta &delta, const Locator &locator) {
    if (delta.size() == 0)
        return {};
    TupleDesc descriptor = delta.shape().descriptor(1, locator.is_hashed);
    Tuplesortstate *sort = sort_by_key(delta, locator, descriptor);
    TupleTableSlot *change = MakeSingleTupleTableSlot(descriptor, &TTSOpsMinimalTuple);
    Applier applier(locator, descriptor);
    while (tuplesort_gettupleslot(sort, true, false, change, nullptr)) {
        CHECK_FOR_INTERRUPTS();
        applier.take(change);
    }
    tuplesort_end(sort);
    return applier.finish();
}

void raise_diverged(Relation table) {
    ereport(ERROR, errcode(pg::contents_diverged),
            errmsg("table \"%s\" lacks a row that a change removes", RelationGetRelationName(table)),
            errdetail("It was changed by hand, or its query calls a function that is wrongly marked IMMUTABLE."),
            errhint("Call trickle.repair_stream_table() to rebuild the stream table."));
    pg_unreachable();
}

} // namespace trickle::engine
