#include "relay/definition.hpp"

#include "feed/followers.hpp"
#include "pg/ddl.hpp"
#include "pg/roles.hpp"
#include "relay/group.hpp"
#include "relay/json_values.hpp"

extern "C" {
#include "commands/tablecmds.h"
#include "rewrite/rewriteHandler.h"
}

namespace trickle::relay {

namespace {

using pg::Json;

const char *describe(const Stream &stream) {
    pg::Vector<Json> tables, groups;
    for (Oid table : stream.tables)
        if (pg::exists(table))
            tables.push_back(Json::string(pg::qualified_name(table)));
    for (const char *name : stream.restored_tables.value_or(pg::Vector<const char *>()))
        tables.push_back(Json::string(name));
    for (const Group &group : groups_of(stream.view))
        groups.push_back(Json::object({{"name", Json::string(group.name)},
                                       {"start", Json::string(start_names[static_cast<int>(group.start)])},
                                       {"options", group.options.json()},
                                       {"handler", Json::string(group.handler)},
                                       {"search_path", Json::string(group.search_path)},
                                       {"reader", Json::string(group.reader)},
                                       {"reader_options", group.reader_options.json()}}));
    const char *window = DatumGetCString(DirectFunctionCall1(interval_out, stream.resume_window));
    return json_text(Json::object({{"tables", Json::array(tables)},
                                   {"publication", Json::string(stream.publication)},
                                   {"resume_window", Json::string(window)},
                                   {"groups", Json::array(groups)}})
                         .jsonb());
}

/// Without running the view. Empty if it is anything but one constant.
pg::NullableValue value_of(Oid view) {
    Relation relation = table_open(view, NoLock);
    List *targets = get_view_query(relation)->targetList;
    auto *value =
        list_length(targets) == 1 ? reinterpret_cast<Const *>(linitial_node(TargetEntry, targets)->expr) : nullptr;
    pg::NullableValue result;
    if (value && IsA(value, Const) && value->consttype == JSONBOID && !value->constisnull)
        result = datumCopy(value->constvalue, false, -1);
    table_close(relation, NoLock);
    return result;
}

void define_view(const char *command, const char *name, const char *definition) {
    pg::run_sql("%s VIEW %s AS SELECT %s::jsonb AS definition", command,
                quote_qualified_identifier(streams_schema, name), quote_literal_cstr(definition));
}

} // namespace

Oid create_stream_view(const char *name) {
    pg::run_as_extension_owner([&] { define_view("CREATE", name, "{}"); });
    Oid view = get_relname_relid(name, get_namespace_oid(streams_schema, false));
    ATExecChangeOwner(view, GetUserId(), true, AccessExclusiveLock);
    CommandCounterIncrement();
    pg::forget_grants(view);
    return view;
}

void write_definition(Oid view) {
    if (!ConditionalLockRelationOid(view, AccessShareLock))
        return;
    pg::run_as_extension_owner([&] {
        pin_output_settings();
        std::optional<Stream> stream = find_stream(view);
        if (!stream || !pg::exists(view))
            return;
        const char *definition = describe(*stream);
        if (pg::NullableValue old = value_of(view);
            (!old || strcmp(json_text(*old), definition) != 0) && ConditionalLockRelationOid(view, AccessExclusiveLock))
            define_view("CREATE OR REPLACE", stream->name(), definition);
    });
}

void adopt_view(Oid view) {
    pg::NullableValue value = value_of(view);
    if (!value || find_stream(view))
        return;
    Options definition(*value);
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
