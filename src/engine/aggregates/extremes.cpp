// The accumulator for min, max and samples: the first few distinct values in order, with exact weights.
//
// Once a value has had to be dropped the list is cut: its last entry is then a boundary, past which nothing is
// known. The sum of two lists is known up to the earlier boundary. A group is read again only when all its
// values before the boundary have gone. Of a large group only the first values are read, which an index can give.
#include "engine/aggregates/accumulator.hpp"

namespace trickle::engine {

namespace {

class Extreme final : public Accumulator {
  public:
    using Accumulator::Accumulator;

    void add(Datum value, int64 weight) override {
        if (is_cut_ && compare(value, entries_.back().value) > 0)
            return;
        int at = place(value);
        entries_[at].weight += weight;
        if (entries_[at].weight == 0 && !(is_cut_ && at == entries_.size() - 1))
            erase(at);
        cut_to(working_size + spare_);
    }
    void absorb(StateReader &state) override {
        bool is_cut = state.number() != 0;
        int64 count = state.number();
        spare_ = count > working_size ? static_cast<int>(count) : spare_;
        // The last value comes first, so that a boundary takes effect before anything is added.
        for (int64 i = 0; i < count; i++) {
            Datum value = pg::from_image(state.bytes(), type().length, type().by_value);
            if (is_cut && i == 0 && !(is_cut_ && compare(value, entries_.back().value) > 0)) {
                cut_to(place(value) + 1);
                is_cut_ = true;
            }
            add(value, state.number());
        }
    }
    void write(StateWriter &state) const override {
        state.number(is_cut_);
        state.number(entries_.size());
        for (int i = entries_.size() - 1; i >= 0; i--) {
            Datum scratch;
            state.bytes(image(entries_[i].value, scratch));
            state.number(entries_[i].weight);
        }
    }
    bool settle() override {
        is_cut_ |= has_only_first_ && !entries_.empty();
        cut_to(std::max(stored_size, spare_));
        return entries_.empty() || entries_[0].weight > 0;
    }
    void start_again(int values) override {
        entries_.truncate(0);
        is_cut_ = false;
        has_only_first_ = true;
        spare_ = values;
    }

    pg::NullableValue result(Oid, plan::Statistic) const override {
        return entries_.empty() ? std::nullopt : pg::NullableValue(entries_[0].value);
    }

  private:
    /// Room for the deletions of a change, which do not cancel until it meets the stored state.
    static constexpr int working_size = 16;
    static constexpr int stored_size = 6;

    struct Entry {
        Datum value;
        int64 weight;
    };

    std::string_view image(const Datum &value, Datum &scratch) const {
        return pg::image(value, type().length, type().by_value, scratch);
    }

    /// Values that are equal but look different are kept apart, or one that has gone could still be shown.
    int compare(Datum a, Datum b) const {
        if (type().kind != plan::Accumulation::Sample)
            if (int32 order = DatumGetInt32(FunctionCall2Coll(type().compare, type().collation, a, b)); order != 0)
                return (order < 0) == (type().kind == plan::Accumulation::Min) ? -1 : 1;
        Datum a_scratch, b_scratch;
        return image(a, a_scratch).compare(image(b, b_scratch));
    }

    /// The index of the value's entry, which is added if need be.
    int place(Datum value) {
        int low = 0;
        for (int high = entries_.size(); low < high;) {
            int middle = (low + high) / 2;
            int order = compare(value, entries_[middle].value);
            if (order == 0)
                return middle;
            if (order < 0)
                high = middle;
            else
                low = middle + 1;
        }
        Datum scratch;
        std::string_view bytes = image(value, scratch);
        pg::in_context(context(), [&] {
            entries_.insert(low, {pg::from_image(bytes, type().length, type().by_value), 0});
        });
        return low;
    }

    void erase(int at) {
        if (!type().by_value)
            pfree(DatumGetPointer(entries_[at].value));
        entries_.erase(at);
    }

    void cut_to(int size) {
        for (; entries_.size() > size; is_cut_ = true)
            erase(entries_.size() - 1);
    }

    pg::Vector<Entry> entries_;
    /// A large group that has run out once keeps a longer list.
    int spare_ = 0;
    bool is_cut_ = false, has_only_first_ = false;
};

} // namespace

Accumulator *Accumulator::create_extreme(const AccumulatorType &type, MemoryContext context) {
    return make<Extreme>(type, context);
}

} // namespace trickle::engine
