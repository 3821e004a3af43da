#include "engine/aggregates/sorted_groups.hpp"

#include "engine/aggregates/tree.hpp"
#include "engine/joins/render.hpp"
#include "engine/storage/key_hash.hpp"
#include "plan/stages/block.hpp"

namespace trickle::engine {

namespace {

using Result = plan::Tree::Result;

/// These round as the server's do.
Datum interpolate(Oid type, Datum low, Datum high, double share) {
    if (type == FLOAT8OID)
        return Float8GetDatum(DatumGetFloat8(low) + (share * (DatumGetFloat8(high) - DatumGetFloat8(low))));
    Datum part = DirectFunctionCall2(interval_mul, DirectFunctionCall2(interval_mi, high, low), Float8GetDatum(share));
    return DirectFunctionCall2(interval_pl, part, low);
}

Datum array_of(Oid element, RowBuffer items, int dimensions, int *sizes, int *lower_bounds) {
    int16 length;
    bool by_value;
    char alignment;
    get_typlenbyvalalign(element, &length, &by_value, &alignment);
    return PointerGetDatum(construct_md_array(items.values, items.nulls, dimensions, sizes, lower_bounds, element,
                                              length, by_value, alignment));
}

pg::Vector<Transition *> transitions_of(const plan::Stage &stage) {
    pg::Vector<Transition *> transitions;
    for (int column = stage.fold.keys.size(); const Result &result : stage.tree.results) {
        pg::ColumnType type = stage.columns[column++];
        transitions.push_back(result.aggregate ? pg::make<Transition>(*result.aggregate, result.arguments, type)
                                               : nullptr);
    }
    return transitions;
}

/// Takes the changes of a stage's input, and writes its groups.
class Groups {
  public:
    /// `output` may be null.
    Groups(const plan::Stage &stage, const Locator &locator, Delta *output);

    void add(Row row, int64 weight);
    RowCounts finish();

  private:
    /// An aggregate that has no partial states keeps the one state of its group, which can only be added to.
    bool is_combined(int result) const {
        return transitions_[result] && transitions_[result]->can_combine() && !stage_.tree.results[result].is_ordered;
    }
    bool is_whole(int result) const { return transitions_[result] && !is_combined(result); }
    pg::Vector<Transition *> combined() const;

    TupleTableSlot *find(Row keys, int64 hash);
    void change_group();
    void apply_batch(Row keys);
    void feed_whole(std::span<Item> changes, const Row *last);
    void write_group(TupleTableSlot *stored);
    Datum percentile(const Result &result, double fraction);
    pg::NullableValue value_of(const Result &result, Oid type);

    const plan::Stage &stage_;
    int keys_;
    pg::Vector<pg::ColumnType> types_;
    RowShape shape_;
    KeyColumns key_columns_;
    Writer writer_;
    Lookup lookup_;
    /// By result.
    pg::Vector<Transition *> transitions_;
    Trees trees_;
    SortedRows changes_;
    RowBuffer change_, row_;
    Delta *output_;

    // Of the group at hand.
    HeldRow first_change_{shape_.descriptor()};
    Page root_;
    /// By result. Empty for one that is not whole, or must be worked out again.
    pg::Vector<std::optional<Transition::State>> states_;
};

List *sort_order(const plan::Stage &stage) {
    List *clauses = NIL;
    for (const SortGroupClause *key : stage.fold.keys)
        clauses = lappend(clauses, pg::clause_for(key, list_length(clauses) + 1));
    return list_concat(clauses, stage.tree.order);
}

Groups::Groups(const plan::Stage &stage, const Locator &locator, Delta *output)
    : stage_(stage), keys_(stage.fold.keys.size()), types_(plan::types_of(stage.input)), shape_(types_.span()),
      key_columns_(types_.span().first(keys_), stage.fold.keys.span()), writer_(locator.table),
      lookup_(locator, writer_), transitions_(transitions_of(stage)), trees_(stage, locator, writer_, combined()),
      changes_(shape_.descriptor(0, 1), sort_order(stage)), change_(types_.size() + 1), row_(writer_.shape().size()),
      output_(output) {
    for (int i = 0; i < transitions_.size(); i++)
        states_.push_back({});
}

pg::Vector<Transition *> Groups::combined() const {
    pg::Vector<Transition *> found;
    for (int i = 0; i < transitions_.size(); i++)
        if (is_combined(i))
            found.push_back(transitions_[i]);
    return found;
}

void Groups::add(Row row, int64 weight) {
    shape_.normalize(row, change_.values, change_.nulls);
    change_.set(types_.size(), Int64GetDatum(weight));
    changes_.add(change_);
}

TupleTableSlot *Groups::find(Row keys, int64 hash) {
    row_.set(stage_.columns.size(), Int64GetDatum(hash));
    // A fill meets each group once.
    if (output_ == nullptr)
        return nullptr;
    lookup_.start(row_);
    TupleTableSlot *stored = lookup_.next();
    while (stored && !key_columns_.same(Row::of(stored), keys))
        stored = lookup_.next();
    return stored;
}

/// `last` is the last row that the group had before, if any.
void Groups::feed_whole(std::span<Item> changes, const Row *last) {
    bool are_additions = std::ranges::all_of(changes, [](const Item &change) { return change.count > 0; });
    bool are_at_end = last == nullptr || trees_.order().compare(*last, trees_.row_of(changes[0])) <= 0;
    for (int i = 0; std::optional<Transition::State> & state : states_) {
        if (!are_additions || (stage_.tree.results[i].is_ordered && !are_at_end))
            state.reset();
        for (Item &change : changes)
            if (state)
                transitions_[i]->feed(*state, trees_.row_of(change), change.count);
        i++;
    }
}

/// Applies as many of the group's changes as memory allows.
void Groups::apply_batch(Row keys) {
    constexpr int64 bytes_per_item = 256;
    MemoryContext context = pg::make_context("trickle tree");
    StateWriter packed_root;
    pg::in_context(context, [&] {
        pg::Vector<Item> batch;
        int64 room = int64{refresh_memory} * 1024 / 4;
        for (std::optional<Row> row; room > 0 && (row = changes_.current()) && key_columns_.same(*row, keys);
             changes_.advance())
            room -= bytes_per_item +
                    2 * static_cast<int64>(
                            batch.push_back(trees_.item_for(*row, row->after(types_.size()).weight())).entry.size());

        bool needs_last = !root_.items.empty() && std::ranges::any_of(stage_.tree.results, &Result::is_ordered);
        Row last = needs_last ? trees_.at(root_, root_.count() - 1) : Row{};
        trees_.apply(root_, batch.span()).write(packed_root);
        feed_whole(batch.span(), needs_last ? &last : nullptr);
    });
    MemoryContextDelete(context);
    StateReader bytes(pg::payload(packed_root.finish()));
    root_ = Page::read(bytes);
}

Datum Groups::percentile(const Result &result, double fraction) {
    auto at = [&](double place) { return trees_.at(root_, static_cast<int64>(place)).values[result.arguments[0]]; };
    auto count = static_cast<double>(root_.count());
    if (result.kind == Result::Kind::Discrete)
        return at(std::max(std::ceil(fraction * count), 1.0) - 1);
    double place = fraction * (count - 1), before = std::floor(place);
    return place == before
               ? at(place)
               : interpolate(getBaseType(types_[result.arguments[0]].type), at(before), at(before + 1), place - before);
}

pg::NullableValue Groups::value_of(const Result &result, Oid type) {
    int column = result.arguments[0];
    if (result.kind == Result::Kind::Mode)
        return trees_.mode(root_).values[column];
    if (result.fractions && result.fractions->consttype == FLOAT8OID)
        return percentile(result, DatumGetFloat8(result.fractions->constvalue));
    if (result.fractions) {
        ArrayType *shape = DatumGetArrayTypeP(result.fractions->constvalue);
        RowBuffer items(0);
        int count;
        deconstruct_array(shape, FLOAT8OID, sizeof(double), true, TYPALIGN_DOUBLE, &items.values, &items.nulls, &count);
        for (int i = 0; i < count; i++)
            items.values[i] = items.nulls[i] ? 0 : percentile(result, DatumGetFloat8(items.values[i]));
        return array_of(get_element_type(type), items, ARR_NDIM(shape), ARR_DIMS(shape), ARR_LBOUND(shape));
    }

    int64 rows = root_.count();
    int count = static_cast<int>(std::clamp<int64>(rows - result.first + 1, 0, result.last - result.first + 1)),
        one = 1;
    RowBuffer items(count);
    for (int i = 0; i < count; i++) {
        Row row = trees_.at(root_, result.is_from_end ? rows - result.first - i : result.first - 1 + i);
        items.set(i, row.values[column], row.nulls[column]);
    }
    if (result.kind == Result::Kind::Slice)
        return array_of(get_element_type(type), items, count > 0 ? 1 : 0, &count, &one);
    return count == 0 || items.nulls[0] ? std::nullopt : pg::NullableValue(items.values[0]);
}

void Groups::write_group(TupleTableSlot *stored) {
    if (output_ && stored)
        output_->add(Row::of(stored), -1);
    if (root_.items.empty()) {
        writer_.replace(stored, std::nullopt);
        return;
    }
    // The first entry of a page is also its item's.
    for (int key = 0; key < keys_; key++)
        if (int shown = stage_.tree.shown_keys[key]; shown >= 0)
            row_.set(key, trees_.row_of(root_.items[0]).values[shown], trees_.row_of(root_.items[0]).nulls[shown]);

    StateWriter bytes = StateWriter::for_group();
    root_.write(bytes);
    pg::Vector<Transition::State> partial = trees_.states_of(root_);
    for (int i = 0, next = 0; i < states_.size(); i++) {
        Transition *aggregate = transitions_[i];
        Transition::State state = is_combined(i) ? partial[next++] : states_[i].value_or(Transition::State{});
        if (is_whole(i) && !states_[i]) {
            state = aggregate->start();
            trees_.each_entry(root_, [&](Row row, int64 count) { aggregate->feed(state, row, count); });
        }
        if (is_whole(i))
            aggregate->write(state, bytes);
        pg::NullableValue value =
            aggregate ? aggregate->finish(state) : value_of(stage_.tree.results[i], stage_.columns[keys_ + i].type);
        row_.set(keys_ + i, value.value_or(0), !value);
    }
    row_.set(stage_.columns.size() - 1, BoolGetDatum(true));
    row_.set(stage_.columns.size() + 1, bytes.finish());
    if (output_)
        output_->add(row_, 1);
    writer_.replace(stored, row_);
}

void Groups::change_group() {
    first_change_.hold(changes_.current().value_or(Row{}));
    Row keys = first_change_;
    keys.copy_to(row_.values, row_.nulls, keys_);
    TupleTableSlot *stored = find(keys, key_columns_.hash(keys) & INT64_MAX);

    std::optional<StateReader> bytes;
    if (stored)
        bytes = StateReader::of_group(pg::payload(Row::of(stored).values[stage_.columns.size() + 1]));
    root_ = bytes ? Page::read(*bytes) : Page();
    for (int i = 0; i < states_.size(); i++)
        if (is_whole(i))
            states_[i] = bytes ? transitions_[i]->read(*bytes) : transitions_[i]->start();

    for (std::optional<Row> row; (row = changes_.current()) && key_columns_.same(*row, keys);)
        apply_batch(keys);
    write_group(stored);
}

RowCounts Groups::finish() {
    MemoryContext context = pg::make_context("trickle group");
    for (changes_.rewind(); changes_.current(); MemoryContextReset(context))
        pg::in_context(context, [&] { change_group(); });
    MemoryContextDelete(context);
    changes_.end();
    trees_.end();
    lookup_.end();
    return writer_.finish();
}

} // namespace

RowCounts fill_trees(const plan::Stage &stage, const Locator &locator, Evaluator &evaluator) {
    Groups groups(stage, locator, nullptr);
    run_whole(current_rows(stage.input, evaluator.bindings), true, [&](Row row) { groups.add(row.after(1), 1); });
    return groups.finish();
}

RowCounts propagate_trees(const plan::Stage &stage, const Locator &locator, Evaluator &evaluator, Delta &output) {
    Delta *change = evaluator.changes_of(stage);
    Groups groups(stage, locator, &output);
    MemoryContext row_context = pg::make_context("trickle row");
    for (Delta::Cursor cursor(*change); cursor.next(); MemoryContextReset(row_context))
        pg::in_context(row_context, [&] { groups.add(cursor.row(), cursor.weight()); });
    change->release();
    return groups.finish();
}

} // namespace trickle::engine
