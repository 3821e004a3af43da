#include "engine/storage/pairing.hpp"

#include "pg/ddl/ddl.hpp"
#include "pg/trees/expressions.hpp"
#include "engine/storage/ordered_scan.hpp"

extern "C" {
#include "catalog/index.h"
}

namespace trickle::engine {

namespace {

bool has_same_columns(const Locator &a, const Locator &b) {
    return std::ranges::is_permutation(a.columns, b.columns);
}

} // namespace

Pairing::Pairing(const Locator &locator, Writer &writer, Tuplestorestate *coming, TupleTableSlot *slot)
    : locator_(locator), writer_(writer), coming_(coming), slot_(slot) {
    Relation table = writer.table();
    pg::Vector<Form_pg_attribute> columns = pg::live_columns(table);
    pg::Vector<Locator> unique = unique_keys(table);
    auto is_locator = [&](const Locator &key) { return has_same_columns(key, locator); };
    for (const Locator &key : unique)
        if (is_referred_to(table, key.index)) {
            keys_.push_back(key);
            if (!is_locator(key) && cascades_updates(table, key.index))
                cascading_.push_back(key);
        }
    if (std::ranges::any_of(keys_, is_locator))
        keys_.keep_if(is_locator);
    // The query proves no key, so any that the user knows of will do.
    else if (keys_.empty() && locator.is_hashed && locator.columns.size() == columns.size())
        keys_ = unique;
    else if (!keys_.empty() || std::ranges::count(unique, locator.index, &Locator::index) > 0)
        keys_.push_back(locator);
    is_by_locator_ = keys_.empty() || (cascading_.empty() && is_locator(keys_[0]));
    if (is_by_locator_ && keys_.size() == 1 && std::ranges::all_of(locator.columns, [&](int column) {
            return pg::equal_means_identical(pg::ColumnType::of(columns[column]));
        }))
        keys_ = {};
}

void Pairing::remove(TupleTableSlot *stored) {
    if (keys_.empty())
        writer_.remove(stored);
    else
        pg::in_context(context_, [&] { leaving_.push_back({address_of(stored)}); });
}

/// The first leaving row that has the key of the coming one, and `is_wanted(old)`.
template <class IsWanted>
Pairing::Leaving *Pairing::find(const Locator &key, Lookup &lookup, IsWanted is_wanted) {
    Row coming = coming_row();
    lookup.start(coming, key.is_hashed ? DatumGetInt64(coming.values[writer_.shape().size()]) : 0);
    while (TupleTableSlot *stored = lookup.next()) {
        Leaving *old = std::ranges::lower_bound(leaving_, address_of(stored), {}, &Leaving::place);
        auto is_same = [&](int column) { return writer_.shape().same_value(column, writer_.row_in(stored), coming); };
        if (old != leaving_.end() && old->place == address_of(stored) && is_wanted(*old) &&
            (!key.is_hashed || std::ranges::all_of(key.columns, is_same)))
            return old;
    }
    return nullptr;
}

/// By that key, and what is left by each of the others.
Pairing::Pairs Pairing::pair_first_by(const Locator &first) {
    Pairs pairs;
    auto pair_by = [&](const Locator &key) {
        Lookup lookup(key, writer_);
        tuplestore_rescan(coming_);
        for (int i = 0; tuplestore_gettupleslot(coming_, true, false, slot_); i++) {
            Leaving *&old = i < pairs.size() ? pairs[i] : pairs.push_back(nullptr);
            if (old == nullptr && Row::of(slot_).weight() == 1)
                old = find(key, lookup, [](const Leaving &each) { return !each.is_paired; });
            if (old)
                old->is_paired = true;
        }
        lookup.end();
    };
    for (Leaving &old : leaving_)
        old.is_paired = false;
    pair_by(first);
    for (const Locator &key : keys_)
        if (&key != &first)
            pair_by(key);
    return pairs;
}

void Pairing::choose_pairs() {
    pg::Vector<Leaving *> best_deleted;
    for (const Locator &key : keys_) {
        Pairs pairs = pair_first_by(key);
        pg::Vector<Leaving *> deleted;
        for (Leaving &old : leaving_)
            if (!old.is_paired)
                deleted.push_back(&old);
        // Among equals, no row is deleted whose own key stays.
        if (&key == keys_.begin() || deleted.size() < best_deleted.size() ||
            (deleted.size() == best_deleted.size() && has_same_columns(key, locator_) &&
             !std::ranges::equal(deleted, best_deleted))) {
            pairs_ = pairs;
            best_deleted = deleted;
        }
        if (best_deleted.empty())
            break;
    }
    for (Leaving *old : best_deleted)
        write_row(*old, std::nullopt);
}

/// Updates the row, or deletes it if there is none to take its place.
void Pairing::write_row(Leaving &old, std::optional<Row> coming) {
    CHECK_FOR_INTERRUPTS();
    ItemPointerData position;
    itemptr_decode(&position, old.place);
    if (table_tuple_fetch_row_version(writer_.table(), &position, SnapshotAny, stored_))
        pg::in_context(row_context_, [&] { writer_.replace(stored_, coming); });
    MemoryContextReset(row_context_);
    old.is_written = true;
}

/// A row takes a cascading value only once the row that had it has moved on.
bool Pairing::update_unless_blocked(Leaving &old, std::span<Lookup> lookups) {
    for (int i = 0; i < cascading_.size(); i++)
        if (Leaving *holder = find(cascading_[i], lookups[i],
                                   [&](const Leaving &each) { return &each != &old && !each.is_written; })) {
            old.change = old.change ? old.change : ExecCopySlotMinimalTuple(slot_);
            holder->waiters.push_back(&old);
            return false;
        }
    write_row(old, coming_row());
    return true;
}

void Pairing::update_in_order() {
    pg::Vector<Lookup> lookups;
    for (const Locator &key : cascading_)
        lookups.push_back(Lookup(key, writer_));
    pg::Vector<Leaving *> ready;
    tuplestore_rescan(coming_);
    for (int i = 0; tuplestore_gettupleslot(coming_, true, false, slot_); i++)
        if (pairs_[i] && update_unless_blocked(*pairs_[i], lookups.span()))
            ready.append(pairs_[i]->waiters);
    for (int i = 0; i < ready.size(); i++) {
        ExecStoreMinimalTuple(ready[i]->change, slot_, false);
        if (update_unless_blocked(*ready[i], lookups.span()))
            ready.append(ready[i]->waiters);
    }
    // What is left swaps values, which the writer refuses.
    for (Leaving &old : leaving_)
        if (!old.is_written) {
            ExecStoreMinimalTuple(old.change, slot_, false);
            write_row(old, coming_row());
        }
    for (Lookup &lookup : lookups)
        lookup.end();
}

void Pairing::write() {
    if (leaving_.empty())
        return;
    row_context_ = pg::make_context("trickle row");
    stored_ = table_slot_create(writer_.table(), nullptr);
    std::ranges::sort(leaving_, {}, &Leaving::place);
    choose_pairs();
    update_in_order();
    ExecDropSingleTupleTableSlot(stored_);
}

} // namespace trickle::engine
