#include "feed/encode.hpp"

#include "feed/codec.hpp"
#include "pg/fence.hpp"

namespace trickle::feed {

namespace {

/// Two rows of this size still fit in one allocation. A larger one is recorded without its large values.
constexpr Size max_row_size = Size{256} * 1024 * 1024;
constexpr Size large_value_size = max_row_size / MaxHeapAttributeNumber;
constexpr std::size_t usual_max_columns = 32;

uint64 last_sequence = 0;

/// The subscribed values of a row, pointing into the row where they can.
class RowValues {
  public:
    RowValues(const Layout &layout, TupleDesc columns, RowView row) {
        if (row.values == nullptr)
            return;
        std::size_t count = layout.columns.size();
        bool is_usual = count <= usual_max_columns;
        auto *values = is_usual ? reinterpret_cast<core::Value *>(value_room_) : pg::make_array<core::Value>(count);
        Datum *scratch = is_usual ? scratch_ : pg::make_array<Datum>(count);
        for (std::size_t i = 0; i < count; i++) {
            int index = layout.columns[i].number - 1;
            bool by_value = TupleDescAttr(columns, index)->attbyval;
            bool is_absent = row.nulls[index] || (row.gaps && row.gaps[index] != core::Gap::None);
            values[i] = is_absent ? core::Value()
                                  : pg::image(row.values[index], layout.columns[i].length, by_value, scratch[i]);
        }
        values_ = {values, count};
    }

    std::span<const core::Value> get() const { return values_; }

    /// One for each column of the layout. It leaves out the values that make the row too large.
    std::span<const core::Gap> make_gaps(const Layout &layout, RowView row) {
        auto *gaps = pg::make_array<core::Gap>(layout.columns.size());
        bool is_too_large = core::row_size_bound(values_) > max_row_size;
        for (std::size_t i = 0; i < values_.size(); i++)
            if (is_too_large && values_[i].size() > large_value_size) {
                values_[i] = {};
                gaps[i] = core::Gap::TooLarge;
            } else if (row.gaps) {
                gaps[i] = row.gaps[layout.columns[i].number - 1];
            }
        return {gaps, layout.columns.size()};
    }

  private:
    std::span<core::Value> values_;
    // Left uninitialised: this is built once or twice for each row that anyone writes.
    alignas(core::Value) char value_room_[usual_max_columns * sizeof(core::Value)];
    Datum scratch_[usual_max_columns];
};

/// Compares as stored, so that a large value which the UPDATE left alone is not even fetched.
bool same_values(const Layout &layout, TupleDesc columns, RowView a, RowView b) {
    return std::all_of(layout.columns.begin(), layout.columns.end(), [&](const core::Column &column) {
        int index = column.number - 1;
        if (a.nulls[index] || b.nulls[index])
            return a.nulls[index] == b.nulls[index];
        bool by_value = TupleDescAttr(columns, index)->attbyval;
        return datumIsEqual(a.values[index], b.values[index], by_value, column.length);
    });
}

} // namespace

void encode_change(const Layout &layout, TupleDesc columns, core::Operation operation, RowView old_row, RowView new_row,
                   ChangeSink sink) {
    bool has_gaps = old_row.gaps || new_row.gaps;
    if (operation == core::Operation::Update && !layout.is_ordered && !has_gaps &&
        same_values(layout, columns, old_row, new_row))
        return;
    RowValues old_values(layout, columns, old_row), new_values(layout, columns, new_row);
    Size rows_size = core::row_size_bound(old_values.get()) + core::row_size_bound(new_values.get());
    std::span<const core::Gap> old_gaps, new_gaps;
    if (has_gaps || rows_size > max_row_size) {
        old_gaps = old_values.make_gaps(layout, old_row);
        new_gaps = new_values.make_gaps(layout, new_row);
        rows_size = core::row_size_bound(old_values.get()) + core::row_size_bound(new_values.get());
        auto is_gap = [](core::Gap gap) { return gap != core::Gap::None; };
        has_gaps = std::ranges::any_of(old_gaps, is_gap) || std::ranges::any_of(new_gaps, is_gap);
    }
    char usual_room[1024];
    Size size = core::max_sequence_size + 2 + 2 * old_gaps.size() + rows_size;
    char *change = size <= sizeof usual_room ? usual_room : static_cast<char *>(palloc(size));
    char *end = layout.is_ordered ? core::write_sequence(change, ++last_sequence) : change;
    if (has_gaps)
        end = core::write_gaps(end, old_gaps, new_gaps);
    *end++ = static_cast<char>(operation);
    if (old_row.values)
        end = core::write_row(end, layout.columns, old_values.get());
    if (new_row.values)
        end = core::write_row(end, layout.columns, new_values.get());
    sink(layout, {change, end});
}

void restart_sequence() {
    last_sequence = 0;
}

void place_sequence(XLogRecPtr place) {
    // Room for all the rows of one record.
    last_sequence = std::max(last_sequence, place << 16);
}

StringInfoData start_batch(const Layout &layout) {
    StringInfoData batch;
    initStringInfo(&batch);
    appendStringInfoSpaces(&batch, VARHDRSZ + static_cast<int>(core::header_size(layout.columns)));
    core::write_header(VARDATA(batch.data), layout.version, layout.columns);
    return batch;
}

const bytea *seal_batch(const StringInfoData &batch) {
    SET_VARSIZE(batch.data, batch.len);
    core::seal({VARDATA(batch.data), VARSIZE(batch.data) - VARHDRSZ});
    return encode_batch(reinterpret_cast<const bytea *>(batch.data));
}

core::BatchReader open_batch(std::string_view stored) {
    std::string_view plain = decode_batch(stored);
    return pg::call_core([&] { return core::BatchReader(plain); });
}

} // namespace trickle::feed
