#include "relay/definition.hpp"

#include "feed/followers.hpp"
#include "pg/ddl.hpp"
#include "pg/roles.hpp"
#include "relay/group.hpp"
#include "pg/json_values.hpp"
#include "pg/carrier.hpp"
#include "pg/guards.hpp"
#include "pg/queries.hpp"

extern "C" {
#include "commands/tablecmds.h"
#include "rewrite/rewriteHandler.h"
}

namespace trickle::relay {

namespace {

using pg::Json;

/// 1, which the description does not name, was the view's own constant.
constexpr int stream_format = 2;

/// Keys are values from rows. What takes their place is no valid option, so a restored group is never given more.
Json shown_options(const Options &options, bool with_secrets) {
    if (with_secrets || !options.has("keys"))
        return options.json();
    return options.merged_with(Options(Json::object({{"keys", Json::string("withheld")}}).jsonb())).json();
}

const char *describe(const Stream &stream, Snapshot snapshot, bool with_secrets) {
    pg::Vector<Json> tables, groups;
    for (Oid table : stream.tables)
        if (pg::exists(table))
            tables.push_back(Json::string(pg::qualified_name(table)));
    for (const char *name : stream.restored_tables.value_or(pg::Vector<const char *>()))
        tables.push_back(Json::string(name));
    for (const Group &group : groups_of(stream.view, snapshot))
        groups.push_back(Json::object({{"name", Json::string(group.name)},
                                       {"start", Json::string(start_names[static_cast<int>(group.start)])},
                                       {"options", shown_options(group.options, with_secrets)},
                                       {"handler", Json::string(group.handler)},
                                       {"search_path", Json::string(group.search_path)},
                                       {"reader", Json::string(group.reader)},
                                       {"reader_options", group.reader_options.json()}}));
    const char *window = DatumGetCString(DirectFunctionCall1(interval_out, stream.resume_window));
    return pg::json_text(Json::object({{"format", Json::number(stream_format)},
                                       {"tables", Json::array(tables)},
                                       {"publication", Json::string(stream.publication)},
                                       {"resume_window", Json::string(window)},
                                       {"groups", Json::array(groups)}})
                             .jsonb());
}

/// Without running the view. Empty if it is not a description that a restore has read in.
pg::NullableValue description_in(Oid view) {
    Relation relation = table_open(view, NoLock);
    List *outputs = pg::outputs_of(pg::copy(get_view_query(relation)));
    table_close(relation, NoLock);
    if (list_length(outputs) != 1)
        return std::nullopt;
    Node *value = pg::nth(outputs, 0);
    if (const auto *plain = reinterpret_cast<Const *>(value); IsA(value, Const) && plain->consttype == JSONBOID)
        return plain->constisnull ? pg::NullableValue() : plain->constvalue;
    while (IsA(value, CoerceViaIO))
        value = pg::node(castNode(CoerceViaIO, value)->arg);
    const char *text = pg::carried_description(value);
    return text ? pg::NullableValue(Json{text}.jsonb()) : std::nullopt;
}

void define_view(const char *command, const char *name, const char *constant) {
    pg::run_as_extension_owner([&] {
        pg::run_sql("%s VIEW %s AS SELECT %s::trickle.definition::text::jsonb AS definition", command,
                    quote_qualified_identifier(streams_schema, name), quote_literal_cstr(constant));
    });
}

} // namespace

Oid create_stream_view(const char *name) {
    define_view("CREATE", name, "{}");
    Oid view = get_relname_relid(name, get_namespace_oid(streams_schema, false));
    refer_to_itself(view);
    ATExecChangeOwner(view, GetUserId(), true, AccessExclusiveLock);
    CommandCounterIncrement();
    pg::forget_grants(view);
    return view;
}

void refer_to_itself(Oid view) {
    define_view("CREATE OR REPLACE", get_rel_name(view), pg::reference_to(view));
}

const char *describe_stream(Oid view, bool with_secrets) {
    // As of the moment that the rest of a dump shows.
    Snapshot snapshot = ActiveSnapshotSet() && find_stream(view, GetActiveSnapshot()) ? GetActiveSnapshot() : nullptr;
    std::optional<Stream> stream = find_stream(view, snapshot);
    const char *description = nullptr;
    with_secrets |= pg::is_granted_select(view);
    if (stream)
        pg::run_with_output_settings(GetUserId(), [&] { description = describe(*stream, snapshot, with_secrets); });
    return description;
}

void adopt_view(Oid view) {
    pg::NullableValue value = description_in(view);
    if (!value)
        return;
    refer_to_itself(view);
    if (find_stream(view))
        return;
    Options definition(*value);
    pg::require_known_format(definition.integer("format", 1), stream_format,
                             psprintf("stream \"%s\"", get_rel_name(view)));
    store_stream({.view = view,
                  .publication = definition.string("publication"),
                  .resume_window = parse_resume_window(definition.string("resume_window")),
                  .window_follower = feed::add_follower(view, pg::owner_of(view), nullptr),
                  .restored_tables = definition.strings("tables")});
    for (const Options &each : definition.objects("groups")) {
        Group group{.stream = view,
                    .name = each.string("name"),
                    .start = static_cast<Start>(each.keyword("start", start_names)),
                    .options = each.object("options"),
                    .handler = each.string("handler"),
                    .search_path = each.string("search_path"),
                    .reader = each.string("reader"),
                    .reader_options = each.object("reader_options")};
        if (group.name == nullptr || group.search_path == nullptr)
            Options::refuse("groups", "Restore the view as it was dumped.");
        add_group(group);
    }
}

} // namespace trickle::relay
