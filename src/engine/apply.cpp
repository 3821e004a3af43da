#include "engine/apply.hpp"

#include "pg/fence.hpp"
#include "pg/ddl.hpp"
#include "pg/expressions.hpp"

extern "C" {
#include "catalog/index.h"
}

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

/// The unique keys by which a row that goes may be one that comes, though the locator's bytes differ.
pg::Vector<Locator> other_keys(const Locator &locator, Relation table) {
    pg::Vector<Locator> keys = unique_keys(table);
    keys.keep_if([&](const Locator &key) {
        return key.index != locator.index ||
               !std::ranges::all_of(key.columns, [&, live = pg::live_columns(table)](int column) {
                   return pg::equal_means_identical(pg::ColumnType::of(live[column]));
               });
    });
    return keys;
}

class Applier {
  public:
    Applier(const Locator &locator, TupleDesc descriptor)
        : locator_(locator), row_context_(pg::make_context("trickle row")), writer_(locator.table),
          lookup_(locator, writer_), other_keys_(other_keys(locator, writer_.table())),
          held_(MakeSingleTupleTableSlot(descriptor, &TTSOpsMinimalTuple)),
          insertions_(tuplestore_begin_heap(false, false, refresh_memory / 4)) {}

    /// Takes the sorted changes one by one.
    void take(TupleTableSlot *change) {
        if (!TTS_EMPTY(held_) && weight(change) == 1 && can_update(row(held_), change)) {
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
        std::ranges::sort(leaving_, {}, &Leaving::place);
        pg::Vector<Lookup *> by_key;
        for (const Locator &key : leaving_.empty() ? pg::Vector<Locator>() : other_keys_)
            by_key.push_back(pg::make<Lookup>(key, writer_));
        // Rows are inserted last, so that triggers see a row go before another takes its place.
        pg::Vector<bool> is_update;
        while (!by_key.empty() && tuplestore_gettupleslot(insertions_, true, false, held_))
            is_update.push_back(weight(held_) == 1 && std::ranges::any_of(by_key, [&](Lookup *lookup) {
                                    return update_leaving(*lookup, row(held_));
                                }));
        std::ranges::for_each(by_key, &Lookup::end);
        remove_leaving();

        tuplestore_rescan(insertions_);
        for (int i = 0; tuplestore_gettupleslot(insertions_, true, false, held_); i++)
            for (int64 copies = !is_update.empty() && is_update[i] ? 0 : weight(held_); copies > 0; copies--)
                for_one_row([&] { writer_.insert(row(held_)); });
        tuplestore_end(insertions_);
        return writer_.finish();
    }

  private:
    /// A stored row that is to be deleted, unless one that comes has a key of it.
    struct Leaving {
        uint64 place;
        bool is_updated = false;
    };

    static uint64 place_of(TupleTableSlot *stored) { return itemptr_encode(&stored->tts_tid); }
    static int64 weight(TupleTableSlot *change) { return Row::of(change).weight(); }
    static Row row(TupleTableSlot *change) { return Row::of(change).after(1); }

    bool can_update(Row old_row, TupleTableSlot *change) const {
        auto is_same = [&](int column) { return writer_.shape().same_value(column, old_row, row(change)); };
        return weight(held_) == -1 && std::all_of(locator_.columns.begin(), locator_.columns.end(), is_same);
    }

    void remove_held() {
        if (!TTS_EMPTY(held_))
            each_stored(held_, [&](TupleTableSlot *stored) {
                if (other_keys_.empty())
                    writer_.remove(stored);
                else
                    pg::in_context(context_, [&] { leaving_.push_back({place_of(stored)}); });
            });
        ExecClearTuple(held_);
    }

    template <class Work>
    void for_one_row(Work work) {
        CHECK_FOR_INTERRUPTS();
        pg::in_context(row_context_, work);
        MemoryContextReset(row_context_);
    }

    bool update_leaving(Lookup &lookup, Row coming) {
        lookup.start(coming);
        TupleTableSlot *stored = lookup.next();
        Leaving *old = stored ? std::ranges::lower_bound(leaving_, place_of(stored), {}, &Leaving::place) : nullptr;
        if (!stored || old == leaving_.end() || old->place != place_of(stored) || std::exchange(old->is_updated, true))
            return false;
        for_one_row([&] { writer_.update(stored, coming); });
        return true;
    }

    void remove_leaving() {
        TupleTableSlot *stored = table_slot_create(writer_.table(), nullptr);
        for (const Leaving &old : leaving_) {
            ItemPointerData position;
            itemptr_decode(&position, static_cast<int64>(old.place));
            if (!old.is_updated && table_tuple_fetch_row_version(writer_.table(), &position, SnapshotAny, stored))
                for_one_row([&] { writer_.remove(stored); });
        }
        ExecDropSingleTupleTableSlot(stored);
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
    MemoryContext context_ = CurrentMemoryContext;
    MemoryContext row_context_;
    Writer writer_;
    Lookup lookup_;
    pg::Vector<Locator> other_keys_;
    pg::Vector<Leaving> leaving_;
    /// A deletion that the next change may turn into an update.
    TupleTableSlot *held_;
    Tuplestorestate *insertions_;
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
