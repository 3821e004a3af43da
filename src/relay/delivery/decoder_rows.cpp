// The part of the decoder that decides which rows a reader gets: by partition, key, condition and operation.
#include "relay/delivery/decoder.hpp"

#include "core/hash.hpp"
#include "pg/fence.hpp"

#include <charconv>

namespace trickle::relay {

namespace {

/// A number has the same text whatever its type and scale.
std::string_view plain_text(JsonbValue value) {
    if (value.type == jbvString)
        return pg::content_of(value);
    return value.type == jbvNumeric ? numeric_normalize(value.val.numeric) : pg::json_text(pg::jsonb_datum(value));
}

} // namespace

/// It is parsed again after a table has taken another's place, and after an upgrade of the server.
void Decoder::prepare_condition(const Group &group) {
    ErrorData *error = pg::attempt_on_data([&] {
        Node *tree = condition_from(choice_.condition_tree);
        bool is_stored = tree != nullptr;
        if (!is_stored)
            run_with_path(GetUserId(), group.search_path,
                          [&] { tree = parse_row_condition(choice_.condition, table_); });
        condition_ = pg::make<Condition>(tree);
        const NamedColumns &named = choice_.condition_columns;
        for (const Var *column : condition_->columns())
            condition_fields_.push_back(field_of(is_stored
                                                     ? named.find(named.numbers.index_of(column->varattno), table_)
                                                     : table_.find_column(column->varattno)));
    });
    condition_error_ = error ? error->message : nullptr;
}

/// Of the values as text, so that rows of two tables share a partition even if their columns' types differ. Empty if
/// the group has no partitions, or a value is not known. Stored places depend on it, so it may never change.
std::optional<uint64> Decoder::partition_hash(const Side &side) {
    if (!side.values || !router_.is_partitioned())
        return std::nullopt;
    core::Digest digest;
    room_ = MaxAllocSize;
    for (const Field *field : partition_fields_) {
        if (side.gap(*field) == core::Gap::OldUnavailable || side.gap(*field) == core::Gap::UnchangedToast)
            return std::nullopt;
        Oid type = field->fits && !field->is_omitted ? field->column->type : InvalidOid;
        core::Value image = field->index < 0 ? core::Value() : side.values[field->index];
        JsonbValue value;
        if ((type == INT4OID && image.size() == sizeof(int32)) || (type == INT8OID && image.size() == sizeof(int64))) {
            Datum number = field->type->from_image(image);
            char digits[24];
            digest.add({digits, std::to_chars(digits, std::end(digits),
                                              type == INT4OID ? DatumGetInt32(number) : DatumGetInt64(number))
                                    .ptr});
        } else if (convert(*field, side, value) <= State::JsonText) {
            digest.add(plain_text(value));
        }
    }
    return digest.value();
}

std::array<std::optional<uint64>, 2> Decoder::partition_hashes(const Side &old_row, const Side &new_row) {
    std::optional<uint64> before = partition_hash(old_row), after = partition_hash(new_row);
    return {before ? before : after, after ? after : before};
}

bool Decoder::is_in_share(core::BatchReader batch, core::Operation operation) {
    auto [old_row, new_row] = read_rows(batch, operation);
    auto [before, after] = partition_hashes(old_row, new_row);
    return router_.wants(before) || (after != before && router_.wants(after));
}

/// Empty if the row lacks part of the key.
std::optional<bool> Decoder::has_wanted_key(const Side &side) {
    pg::Vector<JsonbValue> key;
    room_ = MaxAllocSize;
    for (const Field &field : fields_)
        if (bms_is_member(field.column->number, choice_.key_columns) &&
            convert(field, side, key.push_back({})) != State::Present)
            return std::nullopt;
    return choice_.wants_key(DatumGetJsonbP(pg::jsonb_datum(pg::json_array(key))));
}

/// Returns false if the row lacks it. It can raise if the column has had another type.
bool Decoder::take_value(const Var &column, const Field *field, const Side &side, Datum &value, bool &is_null) {
    if (field && side.gap(*field) != core::Gap::None && side.gap(*field) != core::Gap::TooLarge)
        return false;
    if (!field || field->is_omitted || side.gap(*field) != core::Gap::None) {
        failure_ = psprintf("The change lacks a column that the condition on table %s reads.", table_.name);
        return false;
    }
    // A change that is older than the column has a null there.
    core::Value image = field->index < 0 ? core::Value() : side.values[field->index];
    if ((is_null = image.data() == nullptr))
        return true;
    if (field->fits && (field->column->type == column.vartype || getBaseType(field->column->type) == column.vartype)) {
        value = field->type->from_image(image);
        return true;
    }
    JsonbValue json;
    room_ = MaxAllocSize;
    if (convert(*field, side, json) > State::JsonText)
        return false;
    Oid input, parameter;
    getTypeInputInfo(column.vartype, &input, &parameter);
    std::string_view text = plain_text(json);
    value = OidInputFunctionCall(input, pnstrdup(text.data(), text.size()), parameter, -1);
    return true;
}

/// Empty if that cannot be told.
std::optional<bool> Decoder::meets_condition(const Side &side) {
    std::optional<bool> is_met;
    auto evaluate = [&] {
        auto *values = pg::make_array<Datum>(condition_->columns().size());
        auto *nulls = pg::make_array<bool>(condition_->columns().size());
        for (int i = 0; const Var *column : condition_->columns()) {
            if (!take_value(*column, condition_fields_[i], side, values[i], nulls[i]))
                return;
            i++;
        }
        is_met = condition_->holds(values, nulls);
    };
    auto has_its_type = [&](const Var *column, const Field *field) {
        return field && field->fits && field->column->type == column->vartype;
    };
    const char *error = condition_error_;
    if (condition_ && condition_->is_safe() &&
        std::ranges::equal(condition_->columns(), condition_fields_, has_its_type))
        evaluate();
    else if (ErrorData *raised = condition_ ? pg::attempt_on_data(evaluate) : nullptr)
        error = raised->message;
    if (error)
        failure_ = psprintf("The condition on table %s fails: %s.", table_.name, error);
    is_undecided_ |= !is_met && failure_;
    return is_met;
}

/// To this group, a row that moves into its selection is new, and one that moves out is gone. Returns whether anything
/// is left of the change.
bool Decoder::select_rows(Side &old_row, Side &new_row) {
    auto narrow = [&](std::optional<bool> (Decoder::*test)(const Side &), bool takes_unknown) {
        std::optional<bool> was = old_row.values ? (this->*test)(old_row) : std::nullopt;
        std::optional<bool> is = new_row.values ? (this->*test)(new_row) : std::nullopt;
        old_row.values = was.value_or(takes_unknown || is.value_or(failure_)) ? old_row.values : nullptr;
        new_row.values = is.value_or(takes_unknown || was.value_or(failure_)) ? new_row.values : nullptr;
    };
    // The WAL lacks an old key only if that has not changed. Any other column may have.
    if (choice_.key_columns)
        narrow(&Decoder::has_wanted_key, false);
    if (choice_.condition)
        narrow(&Decoder::meets_condition, true);
    Op op = !old_row.values ? Op::Insert : new_row.values ? Op::Update : Op::Delete;
    return (old_row.values || new_row.values) && (wants(op) || failure_);
}

} // namespace trickle::relay
