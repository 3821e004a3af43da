#include "relay/streams/definition.hpp"

#include "feed/consumers/consumer.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/session/roles.hpp"
#include "relay/groups/group.hpp"
#include "pg/values/json_values.hpp"
#include "pg/catalog/carrier.hpp"
#include "pg/catalog/guards.hpp"
#include "pg/trees/queries.hpp"
#include "feed/capture/restored_methods.hpp"

extern "C" {
#include "commands/tablecmds.h"
#include "rewrite/rewriteHandler.h"
}

namespace trickle::relay {

namespace {

using pg::Json;

/// Keys and conditions have values from rows. What takes their place is no valid option, so a restored group is never
/// given more.
Json shown_options(pg::Options options, bool with_secrets) {
    for (const char *secret : {"keys", "where"})
        if (!with_secrets && options.has(secret))
            options = options.merged_with(pg::Options(Json::object({{secret, Json::string("withheld")}}).jsonb()));
    return options.json();
}

Json describe(const Stream &stream, Snapshot snapshot, bool with_secrets) {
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
                                       {"reader", Json::string(group.is_sync ? "SYNC" : nullptr)},
                                       {"reader_options", group.reader_options.json()}}));
    const char *window = DatumGetCString(DirectFunctionCall1(interval_out, stream.resume_window));
    return Json::object({{"tables", Json::array(tables)},
                         {"wal_sources", pg::string_array(feed::wal_sources_of(stream.view))},
                         {"publication", Json::string(stream.publication)},
                         {"resume_window", Json::string(window)},
                         {"groups", Json::array(groups)}});
}

/// Without running the view. Empty if it is not a description that a restore has read in.
std::optional<pg::Options> description_in(Oid view) {
    Relation relation = table_open(view, NoLock);
    List *outputs = pg::outputs_of(pg::copy(get_view_query(relation)));
    table_close(relation, NoLock);
    return list_length(outputs) == 1
               ? pg::read_carrier(pg::nth(outputs, 0), psprintf("stream \"%s\"", get_rel_name(view)))
               : std::nullopt;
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

std::optional<Json> describe_stream(Oid view, Snapshot snapshot, bool with_secrets) {
    std::optional<Stream> stream = find_stream(view, snapshot);
    std::optional<Json> description;
    with_secrets |= pg::is_granted_select(view);
    if (stream)
        pg::run_with_output_settings(GetUserId(), [&] { description = describe(*stream, snapshot, with_secrets); });
    return description;
}

void adopt_view(Oid view) {
    std::optional<pg::Options> value = description_in(view);
    if (!value)
        return;
    refer_to_itself(view);
    if (find_stream(view))
        return;
    const pg::Options &definition = *value;
    store_stream({.view = view,
                  .publication = definition.string("publication"),
                  .resume_window = parse_resume_window(definition.string("resume_window")),
                  .window_consumer = add_stream_consumers(view),
                  .restored_tables = definition.strings("tables")});
    for (const char *source : definition.strings("wal_sources"))
        feed::restore_wal_source(view, source);
    for (const pg::Options &each : definition.objects("groups")) {
        Group group{.stream = view,
                    .name = each.string("name"),
                    .start = static_cast<Start>(each.keyword("start", start_names)),
                    .options = each.object("options"),
                    .handler = each.string("handler"),
                    .search_path = each.string("search_path"),
                    .is_sync = each.has("reader"),
                    .reader_options = each.object("reader_options")};
        if (group.name == nullptr || group.search_path == nullptr)
            pg::Options::refuse("groups", "Restore the view as it was dumped.");
        add_group(group);
    }
}

} // namespace trickle::relay
