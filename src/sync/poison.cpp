#include "sync/poison.hpp"

#include "core/hash.hpp"
#include "pg/fence.hpp"
#include "pg/json.hpp"
#include "pg/types.hpp"
#include "relay/control.hpp"
#include "relay/text.hpp"
#include "sync/renderer.hpp"

namespace trickle::sync {

namespace {

using pg::Json;

constexpr pg::Catalog poisons = relay::control("poison");
constexpr pg::Catalog rows = relay::control("poison_row");
constexpr const char *state_names[] = {"PAUSING", "QUARANTINED", "DUE", "SUPERSEDED"};
constexpr const char *operation_names[] = {"INSERT", "UPDATE", "DELETE"};

/// Calls `use` with the primary key that both tables have.
template <class Use>
auto with_key(feed::Consumer group, RecordPlace place, Use use) {
    return use(pg::Catalog::Key{group, Int64GetDatum(place.position), Int64GetDatum(place.ordinal),
                                Int32GetDatum(place.part)});
}

Poison poison_from(const pg::Row &row) {
    return {{row.int8(1), row.int8(2), DatumGetInt32(row[3])},
            row.keyword<Poison::State>(4, state_names),
            row.oid(5),
            DatumGetUInt64(row[6]),
            DatumGetUInt64(row[7])};
}

/// Making jsonb of a row takes many times its size in memory.
constexpr Size largest_shown = Size{1024} * 1024;

Size size_of(const relay::Table &table, const relay::Cell *row) {
    Size size = 0;
    for (int i = 0; i < table.columns.size(); i++)
        if (!row[i].is_null && get_typlen(table.columns[i].type) == -1)
            size += VARSIZE_ANY(DatumGetPointer(row[i].value));
    return size;
}

/// A missing cell is left out.
Json json_of(const relay::Table &table, const relay::Cell *row) {
    StringInfo text = makeStringInfo();
    for (int i = 0; i < table.columns.size(); i++)
        if (const relay::Column &column = table.columns[i]; column.is_published && !row[i].is_missing) {
            appendStringInfo(text, "%s%s:", text->len > 0 ? "," : "", Json::string(column.name).source);
            row[i].is_null ? pg::append(text, "null") : pg::JsonType::of(column.type)->append_json(text, row[i].value);
        }
    return {psprintf("{%s}", text->data)};
}

pg::NullableValue texts_of(const relay::Table &table, const relay::Cell *row) {
    pg::Vector<const char *> texts;
    for (int i = 0; i < table.columns.size(); i++) {
        if (row[i].is_missing && !row[i].is_omitted)
            return std::nullopt;
        while (texts.size() < table.columns[i].number)
            texts.push_back(nullptr);
        if (StringInfo text = row[i].is_null ? nullptr : makeStringInfo()) {
            pg::JsonType::of(table.columns[i].type)->append_text(text, row[i].value);
            texts.back() = text->data;
        }
    }
    Datum array = pg::text_array(texts.span());
    for (const char *text : texts)
        if (text)
            pfree(const_cast<char *>(text));
    return array;
}

} // namespace

PoisonRow PoisonRow::describe(const TrickleRecord &record, const relay::Table &table, const relay::Cell *row,
                              const char *error) {
    PoisonRow described{relay::from_utf8(view(record.change_id)), static_cast<TrickleOperation>(record.operation),
                        pstrdup(error)};
    pg::Vector<const char *> omitted;
    for (int i = 0; i < table.columns.size(); i++)
        if (row[i].is_omitted)
            omitted.push_back(table.columns[i].name);
    auto with_row = [&](Json json) {
        relay::Options change(
            Json::object({{"change_id", Json::string(described.change_id)},
                          {"relation", Json::string(table.name)},
                          {"op", Json::string(operation_names[record.operation])},
                          {"key", Json{record.key.data ? relay::from_utf8(view(record.key)) : "null"}},
                          {"not_captured", relay::string_array(omitted)},
                          {record.operation == TRICKLE_DELETE ? "old" : "new", json}})
                .jsonb());
        described.changes = Json::array({(omitted.empty() ? change.without("not_captured") : change).json()}).jsonb();
    };
    if (size_of(table, row) > largest_shown || pg::attempt([&] { with_row(json_of(table, row)); }))
        with_row({"null"});
    pg::attempt([&] { described.cells = texts_of(table, row); });
    return described;
}

const relay::Cell *PoisonRow::cells_for(const relay::Table &table) const {
    if (!cells)
        ereport(ERROR, errcode(pg::poison_record),
                errmsg("the row is not known whole, so only trickle.reconcile_sync() or a new change can mend it"));
    pg::Vector<const char *> texts = pg::text_array_items(cells.value_or(0));
    pg::Vector<const char *> omitted =
        relay::Options(DirectFunctionCall2(jsonb_array_element, changes, Int32GetDatum(0))).strings("not_captured");
    auto *row = pg::make_array<relay::Cell>(table.columns.size());
    for (int i = 0; const relay::Column &column : table.columns) {
        const char *text = column.number <= texts.size() ? texts[column.number - 1] : nullptr;
        bool is_omitted = !text && std::ranges::count(omitted, std::string_view(column.name)) > 0;
        row[i++] = {text ? pg::parse_value(text, column.type) : 0, text == nullptr, is_omitted, is_omitted};
    }
    return row;
}

uint64 row_hash(Oid table, TrickleText id) {
    return id.data ? core::hash_bytes(view(id), table) | 1 : 0;
}

pg::Vector<Poison> poisons_of(feed::Consumer group) {
    pg::Vector<Poison> all;
    for (const pg::Row &row : poisons.select({group}))
        all.push_back(poison_from(row));
    return all;
}

std::optional<Poison> find_poison(feed::Consumer group, RecordPlace place) {
    std::optional<pg::Row> row = with_key(group, place, [](pg::Catalog::Key key) { return poisons.find(key); });
    return row ? std::optional(poison_from(*row)) : std::nullopt;
}

PoisonRow get_poison_row(feed::Consumer group, RecordPlace place) {
    std::optional<pg::Row> found = with_key(group, place, [](pg::Catalog::Key key) { return rows.find(key); });
    if (!found)
        ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg("the quarantine has changed meanwhile"));
    pg::Row row = found.value_or(pg::Row(0));
    return {row.string(4), static_cast<TrickleOperation>(DatumGetInt32(row[5])), row.string(6), row[8],
            row.is_null(9) ? std::nullopt : pg::NullableValue(row[9])};
}

pg::Vector<Poison> poisons_named(feed::Consumer group, const char *change_id) {
    pg::Vector<Poison> named = poisons_of(group);
    named.keep_if([&](const Poison &poison) { return poison.name_hash == core::hash_bytes(change_id); });
    return named;
}

void store_poison(feed::Consumer group, const Poison &poison) {
    with_key(group, poison.place, [&](pg::Catalog::Key key) {
        poisons.put(key, {group, key.begin()[1], key.begin()[2], key.begin()[3],
                          CStringGetTextDatum(state_names[static_cast<int>(poison.state)]), poison.table,
                          UInt64GetDatum(poison.row_hash), UInt64GetDatum(poison.name_hash)});
    });
}

void store_poison_row(feed::Consumer group, RecordPlace place, const PoisonRow &row) {
    with_key(group, place, [&](pg::Catalog::Key key) {
        rows.put(key, {group, key.begin()[1], key.begin()[2], key.begin()[3], CStringGetTextDatum(row.change_id),
                       Int32GetDatum(row.operation), CStringGetTextDatum(row.error),
                       TimestampTzGetDatum(GetCurrentTimestamp()), row.changes, row.cells});
    });
}

void remove_poison(feed::Consumer group, RecordPlace place) {
    with_key(group, place, [](pg::Catalog::Key key) { poisons.remove(key), rows.remove(key); });
}

void remove_pausing_poisons(feed::Consumer group) {
    for (const Poison &poison : poisons_of(group))
        if (poison.state == Poison::State::Pausing)
            remove_poison(group, poison.place);
}

void remove_poisons(feed::Consumer group) {
    poisons.remove({group});
    rows.remove({group});
}

} // namespace trickle::sync
