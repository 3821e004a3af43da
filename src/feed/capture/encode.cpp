#include "feed/capture/encode.hpp"

#include "feed/buffers/codec.hpp"
#include "pg/fence.hpp"

namespace trickle::feed {

namespace {

/// Two rows of this size still fit in one allocation. A larger one is recorded without its large values.
constexpr Size max_row_size = Size{256} * 1024 * 1024;
constexpr Size large_value_size = max_row_size / MaxHeapAttributeNumber;

uint64 last_sequence = 0;

bool is_toasted(Datum value) {
    return VARATT_IS_EXTERNAL(DatumGetPointer(value)) || VARATT_IS_COMPRESSED(DatumGetPointer(value));
}

Size payload_size(Datum value) {
    return toast_raw_datum_size(value) - VARHDRSZ;
}

/// A large value that the UPDATE left alone is not even fetched. One that it wrote again, as an ORM does, is.
bool is_same_value(Datum a, Datum b, bool by_value, int16 length) {
    if (a == b || (!by_value && datumIsEqual(a, b, false, length)))
        return true;
    if (length != -1 || !(is_toasted(a) || is_toasted(b)) || payload_size(a) != payload_size(b))
        return false;
    Size size = payload_size(a);
    auto *both = static_cast<char *>(MemoryContextAllocHuge(CurrentMemoryContext, 2 * size));
    pg::copy_payload(a, both);
    pg::copy_payload(b, both + size);
    bool is_same = memcmp(both, both + size, size) == 0;
    pfree(both);
    return is_same;
}

/// The value's JSON, or for a large one its type's description.
/// Null if JSON has no form for it. A reader then makes of the value what it can, and the writer goes on.
core::Value look_of(pg::JsonType &type, Datum value, Size size) {
    bool is_small = size <= large_value_size;
    core::Value look = is_small ? core::Value() : type.description();
    if (!look.empty() || size > max_row_size / 4)
        return look;
    auto convert = [&] { look = pg::payload(pg::jsonb_datum(type.convert(value))); };
    if (type.is_enum())
        return convert(), look;
    auto convert_with_settings = [&] {
        int level = NewGUCNestLevel();
        pg::pin_output_settings();
        convert();
        AtEOXact_GUC(false, level);
    };
    if (is_small && !type.may_hold_json())
        convert_with_settings();
    else if (pg::attempt_on_data(convert_with_settings))
        return {};
    return look;
}

} // namespace

EncodedChange::EncodedChange(const Layout &layout, TupleDesc columns, core::Operation operation, RowView old_row,
                             RowView new_row)
    : layout_(layout), columns_(columns),
      operation_(operation), old_{old_row, PerColumn<core::Value>(layout.columns.size()),
                                  PerColumn<Datum>(layout.columns.size())},
      new_{new_row, PerColumn<core::Value>(layout.columns.size()), PerColumn<Datum>(layout.columns.size())},
      is_unchanged_(layout.columns.size()), has_gaps_(old_row.gaps || new_row.gaps) {
    if (operation == core::Operation::Update && find_unchanged() && !layout.is_ordered)
        return;
    Size rows_size = 0;
    for (Side *side : {&old_, &new_})
        if (side->row.values) {
            take_values(*side);
            rows_size += core::row_size(layout.columns, side->values.span());
        }
    if (has_gaps_ || rows_size > max_row_size) {
        rows_size = mark_gaps(old_);
        rows_size += mark_gaps(new_);
        auto is_gap = [](core::Gap gap) { return gap != core::Gap::None; };
        has_gaps_ = std::ranges::any_of(old_.gaps, is_gap) || std::ranges::any_of(new_.gaps, is_gap);
    }
    constexpr Size tags = 4;
    size_ = core::max_sequence_size + tags + 2 * old_.gaps.size() + layout.columns.size() / 8 + rows_size;
}

/// Returns whether all are.
bool EncodedChange::find_unchanged() {
    bool are_all = true;
    for (Size i = 0; const core::Column &column : layout_.columns) {
        int index = std::abs(column.number) - 1;
        auto has_gap = [&](RowView row) { return row.gaps && row.gaps[index] != core::Gap::None; };
        const RowView &a = old_.row, &b = new_.row;
        Form_pg_attribute form = TupleDescAttr(columns_, index);
        bool is_stored = column.length != 0 && !a.nulls[index] && !b.nulls[index];
        is_unchanged_[i] = column.length == 0 ||
                           (!has_gap(a) && !has_gap(b) &&
                            (is_stored ? is_same_value(a.values[index], b.values[index], form->attbyval, form->attlen)
                                       : a.nulls[index] == b.nulls[index]));
        has_unchanged_ |= is_stored && is_unchanged_[i];
        are_all &= is_unchanged_[i++];
    }
    return are_all;
}

void EncodedChange::take_values(Side &side) {
    for (Size i = 0; i < layout_.columns.size(); i++) {
        const core::Column &column = layout_.columns[i];
        int index = std::abs(column.number) - 1;
        const Datum &value = side.row.values[index];
        Form_pg_attribute form = TupleDescAttr(columns_, index);
        if (column.length == 0 || side.row.nulls[index] || (side.row.gaps && side.row.gaps[index] != core::Gap::None) ||
            (&side == &new_ && has_unchanged_ && is_unchanged_[i])) {
            side.values[i] = {};
        } else if (column.number < 0) {
            side.values[i] =
                look_of(*layout_.json_types[i], value, form->attlen == -1 ? payload_size(value) : form->attlen);
        } else if (column.length == -1 && is_toasted(value)) {
            side.values[i] = {&core::value_to_come, payload_size(side.sources[i] = value)};
        } else {
            side.values[i] = pg::image(value, column.length, form->attbyval, side.sources[i]);
        }
    }
}

/// It also leaves out the values that make the row too large, and returns the size of the rest.
Size EncodedChange::mark_gaps(Side &side) const {
    Size count = layout_.columns.size();
    side.gaps = {pg::make_array<core::Gap>(count), count};
    if (side.row.values == nullptr)
        return 0;
    bool is_too_large = core::row_size(layout_.columns, side.values.span()) > max_row_size;
    for (Size i = 0; i < count; i++) {
        const core::Column &column = layout_.columns[i];
        if (&side == &new_ && has_unchanged_ && is_unchanged_[i]) {
            side.gaps[i] = old_.gaps[i];
        } else if (is_too_large && side.values[i].size() > large_value_size) {
            side.values[i] = {};
            side.gaps[i] = column.number > 0 ? core::Gap::TooLarge : core::Gap::None;
        } else if (side.row.gaps && column.number > 0 && column.length != 0) {
            side.gaps[i] = side.row.gaps[column.number - 1];
        }
    }
    return core::row_size(layout_.columns, side.values.span());
}

char *EncodedChange::write(char *out, const Side &side) const {
    if (side.row.values == nullptr)
        return out;
    PerColumn<char *> places(layout_.columns.size());
    out = core::write_row(out, layout_.columns, side.values.span(), places.span().data());
    for (Size i = 0; i < layout_.columns.size(); i++)
        if (side.values[i].data() == &core::value_to_come)
            pg::copy_payload(side.sources[i], places[i]);
    return out;
}

/// If it fails, the batch is as it was.
void EncodedChange::append_to(StringInfo batch) const {
    enlargeStringInfo(batch, static_cast<int>(size_));
    char *out = batch->data + batch->len;
    if (layout_.is_ordered)
        out = core::write_sequence(out, ++last_sequence);
    if (has_gaps_)
        out = core::write_gaps(out, old_.gaps, new_.gaps);
    if (has_unchanged_)
        out = core::write_unchanged(out, is_unchanged_.span());
    *out++ = static_cast<char>(operation_);
    batch->len = static_cast<int>(write(write(out, old_), new_) - batch->data);
}

void restart_sequence() {
    last_sequence = 0;
}

void place_sequence(XLogRecPtr place) {
    // Room for all the rows of one record.
    last_sequence = std::max(last_sequence, place << 16);
}

StringInfoData start_batch(const Layout &layout, int lead) {
    StringInfoData batch;
    initStringInfo(&batch);
    batch.cursor = lead;
    appendStringInfoSpaces(&batch, lead + VARHDRSZ + static_cast<int>(core::header_size(layout.columns)));
    core::write_header(VARDATA(batch.data + lead), layout.version, layout.columns);
    return batch;
}

const bytea *seal_batch(const StringInfoData &batch) {
    char *start = batch.data + batch.cursor;
    SET_VARSIZE(start, batch.len - batch.cursor);
    core::seal({VARDATA(start), VARSIZE(start) - VARHDRSZ});
    return encode_batch(reinterpret_cast<const bytea *>(start));
}

core::BatchReader open_batch(std::string_view stored) {
    std::string_view plain = decode_batch(stored);
    return pg::call_core([&] { return core::BatchReader(plain); });
}

} // namespace trickle::feed
