#include "relay/delivery/decoder.hpp"

#include "pg/fence.hpp"

extern "C" {
#include "parser/parse_coerce.h"
}

namespace trickle::relay {

namespace {

using core::Gap;
using core::Operation;

/// A value up to this size is too small to be too deep for jsonb, and a row of them too small to be too large.
constexpr Size modest_size = Size{8} * 1024;
/// What is left of jsonb's limit for the larger ones.
constexpr Size room_for_large_values = Size{200} * 1024 * 1024;

constexpr const char *state_names[] = {nullptr,           "JSON_NULL",       "JSON_TEXT",    "NOT_PUBLISHED",
                                       "OLD_UNAVAILABLE", "UNCHANGED_TOAST", "DECODE_FAILED"};

/// Null unless the second type has every value of the first.
PGFunction widening(Oid from, Oid to) {
    constexpr std::tuple<Oid, Oid, PGFunction> casts[] = {
        {INT2OID, INT4OID, i2toi4}, {INT2OID, INT8OID, int28}, {INT4OID, INT8OID, int48}, {FLOAT4OID, FLOAT8OID, ftod}};
    for (auto [narrow, wide, cast] : casts)
        if (narrow == from && wide == to)
            return cast;
    return nullptr;
}

} // namespace

Decoder::Decoder(const Table &table, const Leaf &leaf, const Choice &choice, const Standing &standing, Router &router,
                 bool is_snapshot)
    : table_(table), leaf_(leaf), choice_(choice), router_(router),
      ops_(selected_ops(is_snapshot ? pg::Options() : standing.group.options)),
      relation_(CStringGetTextDatum(table.name)), no_states_(pg::jsonb_datum(pg::json_object({}))),
      states_(pg::make_array<State>(table.columns.size())), members_(pg::make_array<JsonbPair>(table.columns.size())),
      key_members_(pg::make_array<JsonbPair>(table.key.size())) {
    for (int i = 0; const Column &column : table.columns)
        fields_.push_back({&column, leaf.columns[i++], pg::json_string(column.name), CStringGetTextDatum(column.name),
                           column.is_published && choice.wants(table, column), table.key.contains(column.number), -1,
                           nullptr});
    for (const Field &field : fields_)
        sorted_.push_back(&field);
    std::ranges::sort(sorted_, pg::precedes_in_jsonb, [](const Field *field) { return field->column->name; });
    for (const Column *column : standing.selection.partition_columns(table))
        partition_fields_.push_back(field_of(column));
    if (choice.condition)
        prepare_condition(standing.group);
}

const Decoder::Field *Decoder::field_of(const Column *column) const {
    return column ? &fields_[static_cast<int>(column - table_.columns.begin())] : nullptr;
}

/// A batch says what type each of its columns had, so a value is never read as another.
void Decoder::follow(const core::BatchReader &batch) {
    if (layout_ == batch.layout())
        return;
    pg::in_context(context_, [&] {
        layout_ = pg::payload(pg::varlena_datum(batch.layout()));
        values_ = pg::make_array<core::Value>(2 * batch.column_count());
        for (Field &field : fields_) {
            auto find = [&](int number) {
                for (std::size_t i = 0; number != InvalidAttrNumber && i < batch.column_count(); i++)
                    if (batch.column(i).number == number)
                        return static_cast<int>(i);
                return -1;
            };
            field.index = find(field.number);
            field.look_index = find(-field.number);
            field.is_omitted = field.index >= 0 && batch.column(field.index).length == 0;
            Oid type = field.index < 0 ? InvalidOid : batch.column(field.index).type;
            // A domain over a built-in type, which is still there if the domain has gone.
            if (field.look_index >= 0 && batch.column(field.look_index).length == 0) {
                Oid base = batch.column(std::exchange(field.look_index, -1)).type;
                type = SearchSysCacheExists1(TYPEOID, type) ? type : base;
            }
            field.type = pg::JsonType::of(type);
            // The server keeps the fields of a composite type from changing only while a column has that type.
            if (field.type && field.type->has_composite() && get_atttype(leaf_.table, field.number) != type)
                field.type = nullptr;
            field.fits = field.type &&
                         (type == field.column->type || (SearchSysCacheExists1(TYPEOID, field.column->type) &&
                                                         IsBinaryCoercible(type, getBaseType(field.column->type))));
            field.widen = widening(type, field.column->type);
        }
    });
}

Decoder::State Decoder::fail(const Field &field, const char *reason) {
    failure_ = psprintf("Column \"%s\" of table %s cannot be decoded: %s.", field.column->name, table_.name, reason);
    return State::Failed;
}

Decoder::Look Decoder::look_of(const Field &field, const Side &side) {
    core::Value stored = field.look_index < 0 ? core::Value() : side.values[field.look_index];
    if (!pg::JsonType::is_description(stored))
        return {stored, field.type};
    return {{}, field.type && field.type->description() == stored ? field.type : pg::JsonType::described(stored)};
}

Decoder::State Decoder::convert(const Field &field, const Side &side, JsonbValue &value) {
    if (field.index < 0 || field.is_omitted)
        return State::NotPublished;
    if (Gap gap = side.gap(field); gap != Gap::None)
        return gap == Gap::OldUnavailable   ? State::OldUnavailable
               : gap == Gap::UnchangedToast ? State::UnchangedToast
                                            : fail(field, "its row was too large to capture");
    core::Value image = side.values[field.index];
    value = {jbvNull};
    if (image.data() == nullptr)
        return State::Present;
    auto [json, type] = look_of(field, side);
    if (json.data())
        return take_look(field, json, value);
    if (type == nullptr)
        return fail(field, "the type that it had is gone, or may have changed");
    State state = State::Present;
    if (type->can_fail() || image.size() > modest_size)
        state = convert_with_care(field, *type, image, value);
    else
        value = type->convert_image(image);
    return state == State::Present && value.type == jbvNull ? State::JsonNull : state;
}

Decoder::State Decoder::take_look(const Field &field, core::Value look, JsonbValue &value) {
    if (look.size() > room_)
        return fail(field, "its row is too large for jsonb");
    room_ -= look.size();
    value = pg::json_tree(pg::varlena_datum(look));
    return State::Present;
}

Decoder::State Decoder::convert_with_care(const Field &field, pg::JsonType &type, core::Value image,
                                          JsonbValue &value) {
    Size size = image.size();
    ErrorData *error = pg::attempt([&] {
        value = type.convert_image(image);
        JsonbValue in_a_row = pg::json_array({&value, 1});
        size = value.type == jbvString ? value.val.string.len : VARSIZE(JsonbValueToJsonb(&in_a_row));
    });
    if (error && error->sqlerrcode == ERRCODE_OUT_OF_MEMORY)
        ReThrowError(error);
    if (error && !type.is_json_text())
        return fail(field, error->message);
    if (size > room_)
        return fail(field, "its row is too large for jsonb");
    room_ -= size;
    // The type json takes some texts that jsonb does not.
    return error ? (value = pg::json_string(image), State::JsonText) : State::Present;
}

/// Empty if that is not known.
std::optional<bool> Decoder::is_unchanged(const Field &field, const Side &old_row, const Side &new_row) {
    if (field.index < 0 || new_row.gap(field) == Gap::UnchangedToast)
        return true;
    if (field.is_omitted || old_row.gap(field) != Gap::None || new_row.gap(field) != Gap::None)
        return std::nullopt;
    core::Value before = old_row.values[field.index], after = new_row.values[field.index];
    return before == after && (before.data() == nullptr) == (after.data() == nullptr);
}

std::optional<pg::Vector<Datum>> Decoder::changed_columns(const Side &old_row, const Side &new_row) const {
    pg::Vector<Datum> names;
    for (const Field &field : fields_) {
        std::optional<bool> is_same = field.is_wanted ? is_unchanged(field, old_row, new_row) : true;
        if (!is_same)
            return std::nullopt;
        if (!*is_same)
            names.push_back(field.name_text);
    }
    return names;
}

void Decoder::fill(const Side &side, Change::Field row, bool gives_key, Change &change) {
    std::size_t count = 0, key_count = 0;
    room_ = room_for_large_values;
    for (const Field *field : sorted_) {
        JsonbPair &member = members_[count];
        State state = field->is_wanted ? convert(*field, side, member.value) : State::NotPublished;
        // A column has one state for both rows: the greatest lack. How a value is shown is told of the last row only.
        State &known = states_[field - fields_.begin()];
        known = known > State::JsonText ? std::max(known, state) : state;
        if (state > State::JsonText)
            continue;
        member.key = field->name;
        count++;
        if (field->is_key)
            key_members_[key_count++] = member;
    }
    change[row] = pg::jsonb_datum(pg::json_object({members_, count}));
    if (key_count > 0 && key_count == table_.key.span().size() && gives_key)
        change[Change::key] = pg::jsonb_datum(pg::json_object({key_members_, key_count}));
}

std::pair<Decoder::Side, Decoder::Side> Decoder::read_rows(core::BatchReader &batch, Operation operation) {
    follow(batch);
    std::size_t width = batch.column_count();
    const Gap *gaps = batch.gaps().empty() ? nullptr : batch.gaps().data();
    Side old_row, new_row;
    if (core::has_old_row(operation))
        old_row = {values_, gaps};
    if (core::has_new_row(operation))
        new_row = {values_ + width, gaps ? gaps + width : nullptr};
    for (const Side *side : {&old_row, &new_row})
        if (side->values)
            pg::call_core([&] { batch.read_row(side->values); });
    return {old_row, new_row};
}

Cell Decoder::cell_of(const Field &field, const Side &side) {
    if (side.gap(field) != Gap::None || (field.is_omitted && field.column->is_published))
        return {.is_missing = true, .is_omitted = field.is_omitted};
    // A change that is older than the column has a null there.
    if (field.index < 0 || !field.column->is_published || side.values[field.index].data() == nullptr)
        return {};
    Cell cell = field.fits ? Cell{field.type->from_image(side.values[field.index]), false} : Cell{.is_missing = true};
    if (field.widen)
        return {DirectFunctionCall1(field.widen, field.type->from_image(side.values[field.index])), false};
    Look look = look_of(field, side);
    // A reader may get the change after its batch has been freed.
    cell.look = look.json.empty() ? std::string_view() : pg::payload(pg::varlena_datum(look.json));
    // Its type was a built-in one by another name, or is no longer as it was described.
    if (cell.look.empty() && look.type && (look.type != field.type || (cell.is_missing && !look.type->can_fail())))
        pg::attempt_on_data(
            [&] { cell.look = pg::payload(pg::jsonb_datum(look.type->convert_image(side.values[field.index]))); });
    return cell;
}

void Decoder::decode_cells(core::BatchReader &batch, Operation operation, Change &change) {
    auto [old_row, new_row] = read_rows(batch, operation);
    Cell *old_cells = old_row.values ? pg::make_array<Cell>(fields_.size()) : nullptr;
    Cell *new_cells = new_row.values ? pg::make_array<Cell>(fields_.size()) : nullptr;
    for (int i = 0; const Field &field : fields_) {
        if (new_cells)
            new_cells[i] = cell_of(field, new_row);
        if (old_cells && new_cells && is_unchanged(field, old_row, new_row) == true) {
            new_cells[i].is_unchanged = true;
            old_cells[i] = new_cells[i];
        } else if (old_cells) {
            old_cells[i] = cell_of(field, old_row);
        }
        i++;
    }
    change.old_cells = old_cells;
    change.new_cells = new_cells;
}

Decoder::Outcome Decoder::decode(core::BatchReader &batch, Operation operation, Change &change) {
    auto [old_row, new_row] = read_rows(batch, operation);

    auto [old_hash, new_hash] = partition_hashes(old_row, new_row);
    bool has_old_partition = router_.wants(old_hash), has_new_partition = router_.wants(new_hash);
    failure_ = nullptr;
    is_undecided_ = false;
    if ((!has_old_partition && !has_new_partition) || !select_rows(old_row, new_row))
        return Outcome::Unwanted;
    if (is_undecided_)
        return Outcome::Undecided;
    // A row that moves to another reader's partition is gone to the one, and new to the other.
    bool is_split = old_row.values && new_row.values && has_old_partition != has_new_partition;
    old_row.values = has_old_partition ? old_row.values : nullptr;
    new_row.values = has_new_partition ? new_row.values : nullptr;
    if (!old_row.values && !new_row.values)
        return Outcome::Unwanted;
    change.partition_hash = new_row.values ? new_hash : old_hash;
    if (is_split)
        change[Change::id] = CStringGetTextDatum(
            psprintf("%s:%s", TextDatumGetCString(change.get(Change::id)), new_row.values ? "new" : "old"));
    if (std::optional<pg::Vector<Datum>> names =
            old_row.values && new_row.values ? changed_columns(old_row, new_row) : std::nullopt) {
        if (names->empty() && choice_.columns)
            return Outcome::Unwanted;
        change[Change::changed_columns] =
            PointerGetDatum(construct_array(names->begin(), names->size(), TEXTOID, -1, false, TYPALIGN_INT));
    }

    change[Change::relation] = relation_;
    change[Change::op] = CStringGetTextDatum(!old_row.values ? "INSERT" : new_row.values ? "UPDATE" : "DELETE");
    std::fill_n(states_, fields_.size(), State::Present);
    if (new_row.values && old_row.values)
        fill(old_row, Change::old_row, old_row.gaps != nullptr, change);
    fill(new_row.values ? new_row : old_row, new_row.values ? Change::new_row : Change::old_row, true, change);

    std::size_t count = 0;
    for (const Field *field : sorted_)
        if (const char *name = state_names[static_cast<int>(states_[field - fields_.begin()])])
            members_[count++] = {field->name, pg::json_string(name)};
    change[Change::column_states] = count == 0 ? no_states_ : pg::jsonb_datum(pg::json_object({members_, count}));
    return failure_ ? Outcome::Failed : Outcome::Whole;
}

} // namespace trickle::relay
