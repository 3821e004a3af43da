#include "sync/mapping/mapping.hpp"

#include "pg/fence.hpp"
#include "relay/groups/selection.hpp"
#include "sync/mapping/key.hpp"
#include "pg/values/labels.hpp"

namespace trickle::sync {

namespace {

using pg::Options;
using relay::Cell;

constexpr Size max_name_size = 200;

const char *default_name(const relay::Table &table) {
    const RangeVar *name = makeRangeVarFromNameList(pg::parse_qualified_name(table.name));
    return strcmp(name->schemaname, "public") == 0 ? name->relname : psprintf("%s.%s", name->schemaname, name->relname);
}

/// A destination has no use for a domain's name.
const char *type_name(pg::ColumnType type) {
    type.type = getBaseTypeAndTypmod(type.type, &type.typmod);
    return format_type_extended(type.type, type.typmod,
                                FORMAT_TYPE_TYPEMOD_GIVEN |
                                    (type.type < FirstNormalObjectId ? 0 : FORMAT_TYPE_FORCE_QUALIFY));
}

} // namespace

Mapping::Mapping(const Settings &settings, const relay::Table &table, bool is_for_log)
    : target_{table.root, table.name}, max_size_(settings.max_document_size),
      shows_as_written_(is_for_log && settings.format == TRICKLE_FORMAT_JSON) {
    for (const relay::Column &column : table.columns)
        if (!has_type(column) && !shows_as_written_)
            ereport(ERROR, errcode(pg::mapping_changed),
                    errmsg("the type that column \"%s\" of table %s had is gone", column.name, table.name));
    Options keys = settings.options.object("key");
    std::optional<Key> key = keys.has(table.name) ? named_key(table, keys.strings(table.name)) : default_key(table);
    if (!key && !is_for_log)
        ereport(
            ERROR, errcode(ERRCODE_INVALID_TABLE_DEFINITION),
            errmsg("table %s has no key, and this destination needs one", table.name),
            errhint("Add a primary key, name unique columns in the option \"key\", or leave it out with \"tables\"."));
    target_.is_keyed = key.has_value();
    target_.key_may_be_null = key && key->may_be_null;
    key_ = key.value_or(Key{}).columns;
    choose_outputs(settings, table);
    describe(settings, table);
    if (transform_) {
        target_.foundations = transform_->foundations();
        target_.surroundings = transform_->surroundings();
    }
    target_.unique_index = key.value_or(Key{}).unique_index;
    for (int column : inputs_)
        target_.inputs.push_back({table.columns[column].name, table.columns[column].number});

    for (const relay::Column &column : table.columns)
        forms_.push_back({get_typlen(column.type), get_typbyval(column.type)});

    pg::Vector<Oid> types;
    for (const Output &output : outputs_)
        types.push_back(output.type.type);
    renderer_ = pg::make<Renderer>(target_, types.span(), settings.format);
    result_ = pg::make_array<Cell>(outputs_.size());
}

void Mapping::choose_outputs(const Settings &settings, const relay::Table &table) {
    Options columns = settings.options.object("columns");
    if (const char *query = settings.options.object("transform").string(table.name)) {
        if (columns.has(table.name))
            Options::refuse("columns", "A table with a transform has the columns that it returns.");
        transform_ = pg::make<Transform>(query, table);
        outputs_ = transform_->outputs();
        inputs_ = transform_->inputs();
        return;
    }
    pg::Vector<AttrNumber> named;
    for (const char *name : columns.strings(table.name))
        named.push_back(relay::column_named(name, table).number);
    for (int i = 0; i < table.columns.size(); i++)
        if (const relay::Column &column = table.columns[i];
            column.is_published && (!columns.has(table.name) || named.contains(column.number) || key_.contains(i))) {
            outputs_.push_back({column.name, type_of(table, column), i});
            inputs_.push_back(i);
        }
}

void Mapping::describe(const Settings &settings, const relay::Table &table) {
    const char *name = settings.options.object("targets").string(table.name);
    if (name && (*name == '\0' || strlen(name) > max_name_size))
        Options::refuse("targets", "A name has 1 to 200 bytes.");
    target_.is_named = name != nullptr;
    target_.name = name ? name : default_name(table);
    core::Digest digest;
    digest.add(target_.name);
    digest.add(target_.is_named);
    digest.add(settings.format);
    digest.add(transform_ ? transform_->fingerprint() : 0);
    for (const Output &output : outputs_) {
        if (std::ranges::count(target_.columns, std::string_view(output.name)) > 0)
            Options::refuse("transform", psprintf("It returns two columns named \"%s\".", output.name));
        digest.add(target_.columns.push_back(output.name));
        target_.types.push_back(type_name(output.type));
    }
    if (outputs_.empty())
        Options::refuse(transform_ ? "transform" : "columns", psprintf("Table %s needs a column.", table.name));
    // By the shape, and not by the catalog, which may be ahead of it.
    for (int column : inputs_) {
        digest.add(table.columns[column].name);
        digest.add(table.columns[column].type_name);
    }
    digest.add(target_.is_keyed);
    for (int column : key_) {
        const Output *output = std::ranges::find(outputs_, column, &Output::source);
        if (output == outputs_.end())
            Options::refuse("transform", psprintf("It must return the key's column \"%s\" as it is, under any name.",
                                                  table.columns[column].name));
        digest.add(target_.key.push_back(static_cast<int32>(output - outputs_.begin())));
    }
    target_.fingerprint = digest.value();
}

Cell Mapping::shown(Cell cell) const {
    cell.look = shows_as_written_ ? cell.look : std::string_view();
    cell.is_null &= cell.look.empty();
    return cell;
}

bool Mapping::lacks_any(const Cell *row, const pg::Vector<int> &columns) const {
    return std::ranges::any_of(columns, [&](int column) {
        const Cell &cell = row[column];
        bool can_be_shown = transform_ ? !cell.look.empty() && transform_->sees_as_text(column)
                                       : !cell.look.empty() || (cell.is_omitted && !key_.contains(column));
        return cell.is_missing && !(can_be_shown && shows_as_written_);
    });
}

bool Mapping::reads_omitted(const Cell *row) const {
    return std::ranges::any_of(inputs_, [&](int column) { return row[column].is_omitted; }) && lacks_any(row, inputs_);
}

/// For a log, a transform sees the labels that the row was written with, and its result is printed with them.
template <class Work>
bool Mapping::as_written(const Cell *row, Work work) {
    if (!transform_ || !shows_as_written_)
        return work();
    bool result = false;
    pg::with_labels(transform_->written_labels(row), [&] { result = work(); });
    return result;
}

bool Mapping::leaves_out(const Cell *row) {
    Transform *transform = transform_;
    return transform && !lacks_any(row, inputs_) && as_written(row, [&] { return !transform->takes(row); });
}

bool Mapping::changes_key(const Cell *row) const {
    return !target_.is_keyed || !std::ranges::all_of(key_, [&](int column) { return row[column].is_unchanged; });
}

bool Mapping::changes_anything(const Cell *row) const {
    return !std::ranges::all_of(inputs_, [&](int column) { return row[column].is_unchanged; });
}

uint64 Mapping::identity_of(const Cell *row) const {
    core::Digest digest;
    for (int column : target_.is_keyed ? key_ : inputs_) {
        const Cell &cell = row[column];
        auto [length, is_by_value] = forms_[column];
        digest.add(cell.is_null);
        if (cell.is_null)
            digest.add(cell.look);
        else if (is_by_value)
            digest.add(cell.value);
        else
            digest.add(length > 0 ? std::string_view(DatumGetPointer(cell.value), length) : pg::payload(cell.value));
    }
    return digest.value() | 1;
}

void Mapping::require_present(const Cell *row, const pg::Vector<int> &columns) const {
    if (lacks_any(row, columns))
        ereport(ERROR, errcode(pg::decode_failed),
                errmsg("the row is not known whole: it is too large, its type has changed, or its table lacks REPLICA "
                       "IDENTITY FULL"));
}

bool Mapping::add_key(TrickleRecord &record, const Cell *row, TextStore &store) {
    require_present(row, key_);
    for (int i = 0; i < key_.size(); i++)
        result_[target_.key[i]] = shown(row[key_[i]]);
    renderer_->add_key(record, result_, store);
    return target_.key_may_be_null ||
           std::ranges::none_of(target_.key, [&](int column) { return result_[column].is_null; });
}

bool Mapping::add_row(TrickleRecord &record, const Cell *row, TextStore &store) {
    require_present(row, inputs_);
    if (transform_ && !transform_->apply(row, result_))
        return false;
    for (int i = 0; i < outputs_.size(); i++)
        if (outputs_[i].source >= 0)
            result_[i] = shown(row[outputs_[i].source]);
    if (Size size = renderer_->add_row(record, result_, store); size > max_size_)
        ereport(ERROR, errcode(pg::poison_record),
                errmsg("the row has %zu bytes, and max_document_size is %zu", size, max_size_));
    return true;
}

void Mapping::add_old_row(TrickleRecord &record, const Cell *row, TextStore &store) {
    TrickleRecord old{.operation = TRICKLE_INSERT};
    if (!lacks_any(row, inputs_) && map(old, row, store)) {
        record.old_document = old.document;
        record.old_values = old.values;
    }
}

bool Mapping::map(TrickleRecord &record, const Cell *row, TextStore &store) {
    bool has_key = add_key(record, row, store);
    if (record.operation == TRICKLE_DELETE && target_.is_keyed)
        return has_key;
    if (as_written(row, [&] { return add_row(record, row, store); })) {
        if (!has_key)
            ereport(ERROR, errcode(pg::poison_record), errmsg("the row's key has a null"));
        return true;
    }
    // The transform may have taken the row as it was.
    return std::exchange(record.operation, TRICKLE_DELETE) == TRICKLE_UPDATE && has_key;
}

} // namespace trickle::sync
