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

/// The keys by which a row that goes is the same as one that comes, in order of precedence. What a foreign key refers
/// to comes first, since that decides whose its rows are. Empty if the bytes of the locator's columns tell all.
pg::Vector<Locator> identities(const Locator &locator, Relation table) {
    pg::Vector<Form_pg_attribute> columns = pg::live_columns(table);
    pg::Vector<Locator> unique = unique_keys(table), keys = unique.copy();
    keys.keep_if([&](const Locator &key) { return is_referred_to(table, key.index); });
    auto has_locators_columns = [&](const Locator &key) {
        return std::ranges::is_permutation(key.columns, locator.columns);
    };
    if (std::ranges::any_of(keys, has_locators_columns))
        keys.keep_if(has_locators_columns);
    // The query proves no key, so any that the user knows of will do.
    else if (keys.empty() && locator.is_hashed && locator.columns.size() == columns.size())
        keys = unique;
    else if (const Locator *own = std::ranges::find(unique, locator.index, &Locator::index);
             own != unique.end() || !keys.empty())
        keys.push_back(locator);
    bool is_told_by_bytes =
        keys.size() == 1 && has_locators_columns(keys[0]) && std::ranges::all_of(locator.columns, [&](int column) {
            return pg::equal_means_identical(pg::ColumnType::of(columns[column]));
        });
    return is_told_by_bytes ? pg::Vector<Locator>() : keys;
}

class Applier {
  public:
    Applier(const Locator &locator, TupleDesc descriptor)
        : locator_(locator), row_context_(pg::make_context("trickle row")), writer_(locator.table),
          lookup_(locator, writer_), identities_(identities(locator, writer_.table())),
          held_(MakeSingleTupleTableSlot(descriptor, &TTSOpsMinimalTuple)),
          insertions_(tuplestore_begin_heap(false, false, refresh_memory / 4)) {}

    /// Takes the sorted changes one by one.
    void take(TupleTableSlot *change) {
        if (is_locator_first() && !TTS_EMPTY(held_) && weight(change) == 1 && can_update(row(held_), change)) {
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
        // Rows are inserted last, so that triggers see a row go before another takes its place.
        pg::Vector<bool> is_update;
        for (const Locator &key : leaving_.empty() ? pg::Vector<Locator>() : identities_) {
            Lookup lookup(key, writer_);
            tuplestore_rescan(insertions_);
            for (int i = 0; tuplestore_gettupleslot(insertions_, true, false, held_); i++) {
                bool &is_done = i < is_update.size() ? is_update[i] : is_update.push_back(false);
                is_done = is_done || (weight(held_) == 1 && update_leaving(key, lookup, row(held_)));
            }
            lookup.end();
        }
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

    bool is_locator_first() const {
        return identities_.empty() || std::ranges::is_permutation(identities_[0].columns, locator_.columns);
    }

    bool has_same_locator(Row a, Row b) const {
        return std::ranges::all_of(locator_.columns,
                                   [&](int column) { return writer_.shape().same_value(column, a, b); });
    }

    bool can_update(Row old_row, TupleTableSlot *change) const {
        return weight(held_) == -1 && has_same_locator(old_row, row(change));
    }

    void remove_held() {
        if (!TTS_EMPTY(held_))
            each_stored(held_, [&](TupleTableSlot *stored) {
                if (identities_.empty())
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

    bool update_leaving(const Locator &key, Lookup &lookup, Row coming) {
        lookup.start(coming, key.is_hashed ? DatumGetInt64(coming.values[writer_.shape().size()]) : 0);
        while (TupleTableSlot *stored = lookup.next()) {
            Leaving *old = std::ranges::lower_bound(leaving_, place_of(stored), {}, &Leaving::place);
            if (old != leaving_.end() && old->place == place_of(stored) && !old->is_updated &&
                (!key.is_hashed || has_same_locator(writer_.row_in(stored), coming))) {
                for_one_row([&] { writer_.update(stored, coming); });
                return old->is_updated = true;
            }
        }
        return false;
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
    pg::Vector<Locator> identities_;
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
