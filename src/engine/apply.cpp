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

/// The keys whose values an update can change, with a foreign key following. A row keeps the values of a sole key that
/// is referred to, so there are none then.
pg::Vector<Locator> cascading_keys(Relation table) {
    pg::Vector<Locator> keys = table->trigdesc ? unique_keys(table) : pg::Vector<Locator>();
    keys.keep_if([&](const Locator &key) { return is_referred_to(table, key.index); });
    bool are_several = keys.size() > 1;
    keys.keep_if([&](const Locator &key) { return are_several && cascades_updates(table, key.index); });
    return keys;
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
    return is_told_by_bytes && cascading_keys(table).empty() ? pg::Vector<Locator>() : keys;
}

class Applier {
  public:
    Applier(const Locator &locator, TupleDesc descriptor)
        : locator_(locator), row_context_(pg::make_context("trickle row")), writer_(locator.table),
          lookup_(locator, writer_), identities_(identities(locator, writer_.table())),
          cascading_(cascading_keys(writer_.table())), held_(MakeSingleTupleTableSlot(descriptor, &TTSOpsMinimalTuple)),
          insertions_(tuplestore_begin_heap(false, false, refresh_memory / 4)) {}

    /// Takes the sorted changes one by one.
    void take(TupleTableSlot *change) {
        if (can_update_at_once() && !TTS_EMPTY(held_) && weight(change) == 1 && can_update(row(held_), change)) {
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
        pair_rows();
        remove_leaving();
        update_leaving();
        // Rows are inserted last, so that triggers see a row go before another takes its place.
        each_coming([&](int i) {
            for (int64 copies = !pairs_.empty() && pairs_[i] ? 0 : weight(held_); copies > 0; copies--)
                for_one_row([&] { writer_.insert(row(held_)); });
        });
        tuplestore_end(insertions_);
        ExecDropSingleTupleTableSlot(stored_);
        return writer_.finish();
    }

  private:
    /// A stored row that is to be deleted, unless one that comes has a key of it.
    struct Leaving {
        uint64 place;
        bool is_paired = false;
        bool is_written = false;
    };

    static uint64 place_of(TupleTableSlot *stored) { return itemptr_encode(&stored->tts_tid); }
    static int64 weight(TupleTableSlot *change) { return Row::of(change).weight(); }
    static Row row(TupleTableSlot *change) { return Row::of(change).after(1); }

    bool can_update_at_once() const {
        return identities_.empty() ||
               (cascading_.empty() && std::ranges::is_permutation(identities_[0].columns, locator_.columns));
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

    /// Visits the number of each row that comes, with that row in `held_`.
    template <class Visit>
    void each_coming(Visit visit) {
        tuplestore_rescan(insertions_);
        for (int i = 0; tuplestore_gettupleslot(insertions_, true, false, held_); i++)
            visit(i);
    }

    /// The first leaving row that has the key of the one in `held_`, and `is_wanted(old)`.
    template <class IsWanted>
    Leaving *find_leaving(const Locator &key, Lookup &lookup, IsWanted is_wanted) {
        Row coming = row(held_);
        lookup.start(coming, key.is_hashed ? DatumGetInt64(coming.values[writer_.shape().size()]) : 0);
        while (TupleTableSlot *stored = lookup.next()) {
            Leaving *old = std::ranges::lower_bound(leaving_, place_of(stored), {}, &Leaving::place);
            if (old != leaving_.end() && old->place == place_of(stored) && is_wanted(*old) &&
                (!key.is_hashed || has_same_locator(writer_.row_in(stored), coming)))
                return old;
        }
        return nullptr;
    }

    void pair_rows() {
        for (const Locator &key : leaving_.empty() ? pg::Vector<Locator>() : identities_) {
            Lookup lookup(key, writer_);
            each_coming([&](int i) {
                Leaving *&pair = i < pairs_.size() ? pairs_[i] : pairs_.push_back(nullptr);
                if (pair == nullptr && weight(held_) == 1)
                    pair = find_leaving(key, lookup, [](const Leaving &old) { return !old.is_paired; });
                if (pair)
                    pair->is_paired = true;
            });
            lookup.end();
        }
    }

    /// Updates the row, or removes it if there is none to take its place.
    void write(Leaving &old, std::optional<Row> coming) {
        ItemPointerData position;
        itemptr_decode(&position, static_cast<int64>(old.place));
        if (table_tuple_fetch_row_version(writer_.table(), &position, SnapshotAny, stored_))
            for_one_row([&] { writer_.replace(stored_, coming); });
        ExecClearTuple(stored_);
        old.is_written = true;
    }

    void remove_leaving() {
        for (Leaving &old : leaving_)
            if (!old.is_paired)
                write(old, std::nullopt);
    }

    /// A row takes a cascading value only after the row that had it has moved on. What is left then swaps values, which
    /// the writer refuses.
    void update_leaving() {
        pg::Vector<Lookup> lookups;
        for (const Locator &key : cascading_)
            lookups.push_back(Lookup(key, writer_));
        auto must_wait = [&](const Leaving *own) {
            for (int i = 0; i < lookups.size(); i++)
                if (find_leaving(cascading_[i], lookups[i],
                                 [&](const Leaving &old) { return &old != own && !old.is_written; }))
                    return true;
            return false;
        };
        for (bool is_stuck = false; !std::ranges::all_of(leaving_, &Leaving::is_written);) {
            bool has_moved = false;
            each_coming([&](int i) {
                if (Leaving *old = pairs_[i]; old && !old->is_written && (is_stuck || !must_wait(old))) {
                    write(*old, row(held_));
                    has_moved = true;
                }
            });
            is_stuck = !has_moved;
        }
        for (Lookup &lookup : lookups)
            lookup.end();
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
    pg::Vector<Locator> cascading_;
    pg::Vector<Leaving> leaving_;
    /// For each row that comes, the one that it updates, or null. Empty if none leaves.
    pg::Vector<Leaving *> pairs_;
    TupleTableSlot *stored_ = table_slot_create(writer_.table(), nullptr);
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
