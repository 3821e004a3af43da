#include "sync/pipeline/poison.hpp"

#include "core/hash.hpp"
#include "pg/fence.hpp"
#include "pg/values/json.hpp"
#include "pg/session/process.hpp"
#include "pg/session/identity.hpp"
#include "pg/values/types.hpp"
#include "relay/control.hpp"
#include "sync/mapping/mapper.hpp"
#include "sync/pipeline/pipeline.hpp"
#include "sync/mapping/renderer.hpp"

namespace trickle::sync {

namespace {

using pg::Json;

constexpr const char *operation_names[] = {"INSERT", "UPDATE", "DELETE"};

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

PoisonRow describe_poison(const TrickleRecord &record, const relay::Table &table, const relay::Cell *row,
                          const char *error) {
    PoisonRow described{pg::from_utf8(view(record.change_id)), static_cast<int32>(record.operation), pstrdup(error), 0};
    pg::Vector<const char *> omitted;
    for (int i = 0; i < table.columns.size(); i++)
        if (row[i].is_omitted)
            omitted.push_back(table.columns[i].name);
    auto with_row = [&](Json json) {
        pg::Options change(Json::object({{"change_id", Json::string(described.change_id)},
                                         {"relation", Json::string(table.name)},
                                         {"op", Json::string(operation_names[record.operation])},
                                         {"key", Json{record.key.data ? pg::from_utf8(view(record.key)) : "null"}},
                                         {"not_captured", pg::string_array(omitted)},
                                         {record.operation == TRICKLE_DELETE ? "old" : "new", json}})
                               .jsonb());
        described.changes = Json::array({(omitted.empty() ? change.without("not_captured") : change).json()}).jsonb();
    };
    if (size_of(table, row) > largest_shown || pg::attempt([&] { with_row(json_of(table, row)); }))
        with_row({"null"});
    pg::attempt([&] { described.cells = texts_of(table, row); });
    return described;
}

const relay::Cell *cells_of(const PoisonRow &stored, const relay::Table &table) {
    if (!stored.cells)
        ereport(ERROR, errcode(pg::poison_record),
                errmsg("the row is not known whole, so only trickle.reconcile_sync() or a new change can mend it"));
    pg::Vector<const char *> texts = pg::text_array_items(stored.cells.value_or(0));
    pg::Vector<const char *> omitted =
        pg::Options(DirectFunctionCall2(jsonb_array_element, stored.changes, Int32GetDatum(0))).strings("not_captured");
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

// Writing quarantined records again.

namespace {

/// Under the mapping as it is now. Empty if that makes nothing of it.
std::optional<TrickleRecord> map_again(const Generation &generation, const Poison &poison) {
    PoisonRow stored = get_poison_row(generation.id(), poison.place);
    relay::Shape shape = relay::schema_version_at(generation.group().stream, generation.standing.position()).shape;
    const relay::Table *table = shape.find(poison.table);
    Mapper mapper(generation);
    if (mapper.is_left_out(poison.table))
        ereport(ERROR, errcode(pg::mapping_changed), errmsg("its table stands still until it is rebuilt"));
    Mapper::Entry entry = table ? mapper.of(*table, 1) : Mapper::Entry{};
    if (entry.mapping == nullptr)
        ereport(ERROR, errcode(pg::mapping_changed), errmsg("the mapping of its table has changed"));
    TextStore store;
    TrickleRecord record{.position = poison.place.position,
                         .ordinal = poison.place.ordinal,
                         .part = poison.place.part,
                         .operation = stored.operation,
                         .target = entry.target,
                         .flags = TRICKLE_RECORD_ENDS_TRANSACTION,
                         .change_id = store.keep(stored.change_id)};
    bool is_wanted = entry.mapping->map(record, cells_of(stored, *table), store);
    return is_wanted ? std::optional(record) : std::nullopt;
}

void replay(Session &session, RecordPlace place) {
    MemoryContext context = CurrentMemoryContext;
    std::optional<TrickleRecord> record;
    const char *failure = nullptr;
    pg::in_transaction([&] {
        Generation generation = session.load();
        Poison poison = find_poison(session.id, place).value_or(Poison{place});
        ErrorData *error = pg::in_context(context, [&] {
            return pg::attempt_on_data([&] {
                pg::run_logged_in_as(generation.owner(), [&] {
                    pg::with_timeout(generation.settings().timeout, [&] { record = map_again(generation, poison); });
                });
            });
        });
        failure = error ? error->message : nullptr;
    });
    if (record && !failure)
        for (const Rejection &rejection : session.write({&*record, 1}, session.bookmark, true, [] {}))
            failure = rejection.message;

    pg::in_transaction([&] {
        Generation generation = session.lock();
        end_replay(session.id, place, failure);
        if (failure)
            return;
        // The stream does not have this write, so a destination that goes back to before it needs a snapshot.
        generation.written_version = generation.earliest_version = session.bookmark.version;
        generation.store();
    });
}

} // namespace

void replay_due(Session &session) {
    MemoryContext context = CurrentMemoryContext, scratch = pg::make_context("trickle replay");
    pg::Vector<Poison> due;
    pg::in_transaction([&] {
        Generation generation = session.load();
        due = pg::in_context(context, [&] { return relay::poisons_of(session.id); });
        // The rest of its transaction comes first.
        due.keep_if([&](const Poison &poison) {
            return poison.state == Poison::State::Due && generation.has_passed(poison.place.position);
        });
    });
    for (const Poison &poison : due) {
        pg::in_context(scratch, [&] { replay(session, poison.place); });
        MemoryContextReset(scratch);
    }
}

} // namespace trickle::sync
