#include "engine/aggregates/fold.hpp"

#include "engine/storage/apply.hpp"
#include "engine/joins/execute.hpp"
#include "engine/joins/render.hpp"

namespace trickle::engine {

bool Refill::read(Row keys, int64 size, const plan::Accumulator &wanted, Accumulator &accumulator) {
    constexpr int min_size = 1000, max_values = 256, rows_per_value = 16, max_scans = 4;
    if (!wanted.is_extreme() || size < min_size || scans_ == max_scans || bindings_.is_behind(stage_.input))
        return false;
    auto values = static_cast<int>(std::min<int64>(size / rows_per_value, max_values));
    PlannedStmt *plan = plan_with_deltas(first_values(stage_, bindings_, keys, wanted, values), bindings_.inputs);
    // With no index that fits, each group takes a scan of its own.
    scans_ += plan->planTree->startup_cost > static_cast<double>(size) * cpu_tuple_cost;
    accumulator.start_again(values);
    run_with_deltas(plan, bindings_.inputs, [&](Row row) { accumulator.add(row.values[0], 1); });
    return accumulator.settle();
}

GroupCodec::GroupCodec(const plan::Stage &stage)
    : stage_(stage), keys_(stage.columns.span().first(stage.fold.keys.size()), stage.fold.keys.span()),
      accumulators_(pg::make_array<Accumulator *>(stage.fold.accumulators.size())), row_(stage.columns.size() + 2) {
    for (const plan::Accumulator &accumulator : stage.fold.accumulators) {
        Oid type = exprType(pg::nth(stage.input[0].outputs, accumulator.argument));
        types_.push_back(AccumulatorType::of(accumulator.kind, type, accumulator.collation));
    }
}

bool GroupCodec::resume(int accumulator, Row stored) const {
    int column = stage_.fold.columns.index_of({accumulator}), size_column = stage_.fold.columns.index_of({0});
    return !stored.nulls[column] &&
           accumulators_[accumulator]->resume(stored.values[column], stage_.columns[column].type,
                                              DatumGetInt64(stored.values[size_column]));
}

GroupCodec::Group GroupCodec::combine(Row change, int64 hash, const Row *stored, Refill *refill) const {
    int state_column = hash_column() + 1;
    bool has_state = !stage_.fold.is_shown_whole, is_known = true;
    StateReader old_state =
        stored && has_state ? StateReader::of_group(pg::payload(stored->values[state_column])) : StateReader({});
    StateWriter new_state = StateWriter::for_group();
    auto size = [&] { return DatumGetInt64(accumulators_[0]->result(INT8OID, plan::Statistic::Plain).value_or(0)); };
    Row changes = change.after(keys_.size());
    for (int i = 0; i < types_.size(); i++) {
        Accumulator *accumulator = accumulators_[i] = Accumulator::create(types_[i], CurrentMemoryContext);
        if (stored && has_state)
            accumulator->absorb(old_state);
        else if (stored)
            is_known &= resume(i, *stored);
        if (!changes.nulls[i]) {
            StateReader changed_state(pg::payload(changes.values[i]));
            accumulator->absorb(changed_state);
        }
        if (!accumulator->settle())
            is_known = is_known && refill && refill->read(change, size(), stage_.fold.accumulators[i], *accumulator);
        accumulator->write(new_state);
    }
    old_state.finish();

    for (int i = 0; i < stage_.columns.size() && is_known && size() >= 0; i++) {
        const plan::FoldColumn &column = stage_.fold.columns[i];
        if (column.accumulator < 0) {
            row_.set(i, change.values[i], change.nulls[i]);
        } else {
            pg::NullableValue value =
                accumulators_[column.accumulator]->result(stage_.columns[i].type, column.statistic);
            if (value && column.divisor >= 0)
                value = DirectFunctionCall2(
                    numeric_div, *value,
                    DirectFunctionCall1(
                        int8_numeric,
                        accumulators_[column.divisor]->result(INT8OID, plan::Statistic::Plain).value_or(0)));
            row_.set(i, value.value_or(0), !value);
        }
    }
    row_.set(hash_column(), Int64GetDatum(hash));
    row_.set(state_column, new_state.finish());
    return {row_, size(), is_known};
}

FoldWriter::FoldWriter(const plan::Stage &stage, const Bindings &bindings, const Locator &locator, Delta &output,
                       MemoryContext pool, Writer::Access access)
    : stage_(stage), locator_(locator), codec_(stage), refill_(stage, bindings), writer_(locator.table, access),
      lookup_(locator, writer_), writes_at_once_(access == Writer::Access::Write && !writer_.has_triggers()),
      writes_at_end_(writer_.has_triggers()), output_(output), pool_(pool), context_(CurrentMemoryContext),
      key_shape_(stage.columns.span().first(stage.fold.keys.size())), probe_(writer_.shape().size()) {}

void FoldWriter::add_change(Row change) {
    write(change, true);
}

void FoldWriter::replace(Row group) {
    write(group, false);
    unknown_count_--;
}

TupleTableSlot *FoldWriter::find(Row keys, int64 hash) {
    if (stage_.fold.is_shown_whole) {
        lookup_.start(keys, locator_.is_hashed ? key_shape_.hash(keys, locator_.columns.span()) : 0);
    } else {
        probe_.set(codec_.hash_column(), Int64GetDatum(hash));
        lookup_.start(probe_);
    }
    TupleTableSlot *stored = lookup_.next();
    while (stored && !codec_.keys().same(writer_.row_in(stored), keys))
        stored = lookup_.next();
    return stored;
}

void FoldWriter::write(Row change, bool adds_to_stored) {
    int64 hash = stage_.fold.is_shown_whole ? 0 : codec_.keys().hash(change);
    TupleTableSlot *stored = find(change, hash);
    Row old_row = stored ? writer_.row_in(stored) : Row{};
    GroupCodec::Group group = codec_.combine(change, hash, stored && adds_to_stored ? &old_row : nullptr, &refill_);
    if (group.size < 0)
        raise_diverged(writer_.table());
    // Without GROUP BY, the one group outlasts its rows.
    bool exists = group.size > 0 || stage_.fold.keys.empty();
    if (exists && !group.is_known) {
        mark_unknown(change);
        return;
    }
    if (exists && stored && writer_.shape().same(old_row, group.row))
        return;

    if (stored)
        output_.add(old_row, -1);
    if (exists)
        output_.add(group.row, 1);
    if (writes_at_once_)
        writer_.replace(stored, exists ? std::optional(group.row) : std::nullopt);
}

void FoldWriter::mark_unknown(Row keys) {
    Bitmapset *null_keys = nullptr;
    for (int key = 0; key < key_shape_.size(); key++)
        if (keys.nulls[key])
            null_keys = bms_add_member(null_keys, key);
    UnknownGroups *groups = std::find_if(unknown_.begin(), unknown_.end(), [&](const UnknownGroups &other) {
        return bms_equal(other.null_keys, null_keys);
    });
    if (groups == unknown_.end())
        groups = pg::in_context(context_, [&] {
            return &unknown_.push_back({bms_copy(null_keys), Delta::create(key_shape_, pool_)});
        });
    groups->keys->add(keys, 1);
    unknown_count_++;
}

RowCounts FoldWriter::finish() {
    if (unknown_count_ != 0)
        raise_diverged(writer_.table());
    lookup_.end();
    RowCounts counts = writer_.finish();
    output_.finish();
    return writes_at_end_ ? apply(output_, locator_) : counts;
}

} // namespace trickle::engine
