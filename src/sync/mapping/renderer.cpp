#include "sync/mapping/renderer.hpp"

#include "pg/fence.hpp"
#include "pg/values/json.hpp"
#include "pg/values/types.hpp"

namespace trickle::sync {

namespace {

constexpr int max_id_size = 400;
/// In an id, a percent sign begins one of these. Any other text stands for itself.
constexpr std::string_view null_value = "%00", empty_value = "%", colon = "%3A", percent = "%25", hashed = "%#";

} // namespace

TrickleText TextStore::keep(std::string_view text) {
    text = pg::to_utf8(text);
    char *copy = static_cast<char *>(MemoryContextAlloc(context_, text.size() + 1));
    copy[text.copy(copy, text.size())] = '\0';
    size_ += text.size() * 3 / 2 + 2 * MAXIMUM_ALIGNOF;
    return {copy, text.size()};
}

TrickleText *TextStore::allocate(int count) {
    size_ += count * sizeof(TrickleText) * 3 / 2;
    return static_cast<TrickleText *>(MemoryContextAllocZero(context_, count * sizeof(TrickleText)));
}

void IdWriter::add(TrickleText value) {
    if (id_->len > 0)
        appendStringInfoCharMacro(id_, ':');
    if (value.size == 0)
        pg::append(id_, value.data ? empty_value : null_value);
    for (char byte : view(value))
        if (byte == ':' || byte == '%')
            pg::append(id_, byte == ':' ? colon : percent);
        else
            appendStringInfoCharMacro(id_, byte);
}

std::string_view IdWriter::finish() {
    if (id_->len == 0)
        pg::append(id_, empty_value);
    if (id_->len > max_id_size) {
        std::string_view quoted = pg::Json::hex(pg::sha256({id_->data, static_cast<Size>(id_->len)})).source;
        begin();
        pg::append(id_, hashed);
        pg::append(id_, quoted.substr(1, quoted.size() - 2));
    }
    return {id_->data, static_cast<Size>(id_->len)};
}

bool IdWriter::is_hash(std::string_view id) {
    return id.starts_with(hashed);
}

std::optional<pg::Vector<const char *>> IdWriter::split(std::string_view id, int count) {
    pg::Vector<const char *> values;
    for (Size start = 0; count > 0 && start <= id.size();) {
        std::string_view part = id.substr(start, id.find(':', start) - start);
        start += part.size() + 1;
        StringInfo value = makeStringInfo();
        for (std::string_view rest = part == empty_value ? "" : part; !rest.empty() && part != null_value;) {
            if (rest[0] == '%' && !rest.starts_with(colon) && !rest.starts_with(percent))
                return std::nullopt;
            appendStringInfoChar(value, rest.starts_with(colon) ? ':' : rest[0]);
            rest.remove_prefix(rest[0] == '%' ? colon.size() : 1);
        }
        values.push_back(part == null_value ? nullptr : value->data);
    }
    return values.size() == count && (count > 0 || id == empty_value) ? std::optional(values) : std::nullopt;
}

Renderer::Renderer(const Target &target, std::span<const Oid> types, uint32 format)
    : target_(target), format_(format), sorted_key_(target.key.copy()) {
    for (int i = 0; i < target.columns.size(); i++) {
        fields_.push_back(
            {psprintf("%s: ", pg::Json::string(target.columns[i]).source), types[i], pg::JsonType::of(types[i])});
        all_.push_back(i);
    }
    std::ranges::sort(sorted_key_, pg::precedes_in_jsonb, [&](int column) { return target.columns[column]; });
}

std::string_view Renderer::text_of(int column, const relay::Cell &cell) {
    resetStringInfo(scratch_);
    // The text of a row or an array is not its JSON, and is to be had for as long as its type is.
    if (!cell.look.empty() && (cell.is_missing || type_is_enum(getBaseType(fields_[column].type))))
        pg::append(scratch_, cell.look_as_text());
    else
        fields_[column].json->append_text(scratch_, cell.value);
    return {scratch_->data, static_cast<Size>(scratch_->len)};
}

std::string_view Renderer::object_of(std::span<const int> columns, const relay::Cell *row) {
    resetStringInfo(scratch_);
    appendStringInfoCharMacro(scratch_, '{');
    for (int column : columns) {
        const relay::Cell &cell = row[column];
        if (cell.is_omitted)
            continue;
        if (scratch_->len > 1)
            pg::append(scratch_, ", ");
        pg::append(scratch_, fields_[column].label);
        if (!cell.look.empty())
            pg::append(scratch_, pg::json_text(pg::varlena_datum(cell.look)));
        else
            cell.is_null ? pg::append(scratch_, "null") : fields_[column].json->append_json(scratch_, cell.value);
    }
    appendStringInfoCharMacro(scratch_, '}');
    return {scratch_->data, static_cast<Size>(scratch_->len)};
}

void Renderer::add_key(TrickleRecord &record, const relay::Cell *row, TextStore &store) {
    TrickleText *values = format_ == TRICKLE_FORMAT_COLUMNS ? store.allocate(fields_.size()) : nullptr;
    record.values = values;
    if (!target_.is_keyed)
        return;
    id_.begin();
    for (int column : target_.key) {
        std::string_view text = row[column].is_null ? std::string_view() : text_of(column, row[column]);
        if (values && text.data())
            values[column] = store.keep(text);
        text = text.data() ? pg::to_utf8(text) : text;
        id_.add({text.data(), text.size()});
    }
    record.id = store.keep(GetDatabaseEncoding() == PG_UTF8 ? id_.finish() : pg::from_utf8(id_.finish()));
    record.key = store.keep(object_of(sorted_key_.span(), row));
}

Size Renderer::add_row(TrickleRecord &record, const relay::Cell *row, TextStore &store) {
    // Only the format of columns has values.
    if (record.values == nullptr)
        return (record.document = store.keep(object_of(all_.span(), row))).size;
    auto *values = const_cast<TrickleText *>(record.values);
    Size size = 0;
    for (int column : all_) {
        if (!row[column].is_null && values[column].data == nullptr)
            values[column] = store.keep(text_of(column, row[column]));
        size += values[column].size;
    }
    return size;
}

const relay::Cell *Renderer::parse_id(std::string_view id) const {
    std::optional<pg::Vector<const char *>> texts = IdWriter::split(id, target_.key.size());
    if (!texts)
        return nullptr;
    auto *row = pg::make_array<relay::Cell>(fields_.size());
    ErrorData *error = pg::attempt_on_data([&] {
        for (int i = 0; int column : target_.key) {
            const char *text = (*texts)[i++];
            row[column] = {text ? pg::parse_value(pg::from_utf8(text), fields_[column].type) : 0, text == nullptr};
        }
    });
    return error ? nullptr : row;
}

const char *Renderer::key_of_id(std::string_view id) {
    const char *key = nullptr;
    if (const relay::Cell *row = parse_id(id))
        pg::attempt([&] { key = pstrdup(object_of(sorted_key_.span(), row).data()); });
    if (key == nullptr && pg::attempt([&] {
            key = pg::Json::object({{"_id", pg::Json::string(pg::from_utf8(id))}}).source;
        }))
        key = pg::Json::object({{"_id", pg::Json::hex(pg::varlena_datum(id))}}).source;
    return key;
}

} // namespace trickle::sync
