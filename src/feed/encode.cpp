#include "feed/encode.hpp"

namespace trickle::feed {

namespace {

/// Two rows of this size still fit in one allocation. A larger one is recorded as a change without its values.
constexpr Size max_row_size = Size{256} * 1024 * 1024;
constexpr std::size_t usual_max_columns = 32;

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
            values[i] = row.nulls[index] ? core::Value()
                                         : pg::image(row.values[index], layout.columns[i].length, by_value, scratch[i]);
        }
        values_ = {values, count};
    }

    std::span<const core::Value> get() const { return values_; }

  private:
    std::span<const core::Value> values_;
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
    if (operation == core::Operation::Update && same_values(layout, columns, old_row, new_row))
        return;
    RowValues old_values(layout, columns, old_row), new_values(layout, columns, new_row);
    Size old_size = core::row_size_bound(old_values.get()), new_size = core::row_size_bound(new_values.get());
    if (std::max(old_size, new_size) > max_row_size) {
        encode_change(layout, columns, core::Operation::Oversized, {}, {}, sink);
        return;
    }
    char usual_room[1024];
    Size size = 1 + old_size + new_size;
    char *change = size <= sizeof usual_room ? usual_room : static_cast<char *>(palloc(size));
    char *end = change;
    *end++ = static_cast<char>(operation);
    if (old_row.values)
        end = core::write_row(end, layout.columns, old_values.get());
    if (new_row.values)
        end = core::write_row(end, layout.columns, new_values.get());
    sink(layout, {change, end});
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
    return reinterpret_cast<const bytea *>(batch.data);
}

} // namespace trickle::feed
