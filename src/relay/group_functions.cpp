// The SQL functions that manage groups and transformations: arguments in, results out.
#include "relay/arguments.hpp"
#include "relay/control.hpp"
#include "relay/group_lifecycle.hpp"
#include "table/refresh.hpp"

namespace trickle::relay {

namespace {

constexpr const char *all_options[] = {"tables",   "columns",  "keys",     "on_schema_change", "on_decode_failure",
                                       "callback", "max_rows", "on_error", "timeout",          "start"};
constexpr std::span<const char *const> group_options = std::span(all_options).first(6);
constexpr std::span<const char *const> transformation_options = std::span(all_options).first(9);
/// A new group has no checkpoint to start from.
constexpr std::span<const char *const> first_starts = std::span(start_names).first(3);

void alter(const Arguments &arguments, const Group &group, int status) {
    require_group_owner(group);
    std::optional<Options> options;
    if (arguments.has(status + 1))
        options = arguments.options(status + 1, group.handler ? transformation_options : group_options);
    alter_group(group, arguments.is_paused(status), options);
}

std::optional<Group> own_transformation(const Arguments &arguments, bool may_be_missing) {
    std::optional<Group> found = find_named(arguments.string(0));
    if (found && !found->handler)
        found.reset();
    found ? require_stream_owner(found->stream) : report_missing("transformation", arguments.string(0), may_be_missing);
    return found;
}

} // namespace

TRICKLE_SQL_FUNCTION(trickle_create_group) {
    table::require_writable("create_group()");
    Arguments arguments(fcinfo);
    Group group{.stream = arguments.readable_stream(),
                .name = arguments.new_name(1),
                .owner = GetUserId(),
                .start = static_cast<Start>(arguments.keyword(2, first_starts)),
                .options = arguments.options(3, group_options)};
    lock_name(group.stream, group.name);
    if (std::optional<Group> old = find_group(group.stream, group.name))
        report_taken(old->kind(), group.name, arguments.flag(4) && !old->handler && !old->reader);
    else
        create_group(group);
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_alter_group) {
    table::require_writable("alter_group()");
    Arguments arguments(fcinfo);
    alter(arguments, arguments.group(), 2);
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_reset_group) {
    table::require_writable("reset_group()");
    Arguments arguments(fcinfo);
    Group group = arguments.group();
    require_group_owner(group);
    auto start = static_cast<Start>(arguments.keyword(2, start_names));
    if (strcmp(arguments.string(3), group.name) != 0)
        arguments.refuse(3, "it is not the group's name",
                         "A reset skips or repeats changes. To confirm it, give the group's name again.");
    reset_group(group, start);
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_drop_group) {
    table::require_writable("drop_group()");
    Arguments arguments(fcinfo);
    if (arguments.flag(2) &&
        (!find_stream(arguments.string(0)) || !find_group(arguments.readable_stream(), arguments.string(1)))) {
        report_missing("group", arguments.string(1), true);
        PG_RETURN_VOID();
    }
    Group group = arguments.group();
    require_group_owner(group);
    drop_group(group);
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_create_transformation) {
    table::require_writable("create_transformation()");
    Arguments arguments(fcinfo);
    Options options = arguments.options(3, all_options);
    Group group{.stream = arguments.stream(1),
                .name = arguments.new_name(0),
                .start =
                    options.has("start") ? static_cast<Start>(options.keyword("start", first_starts)) : Start::Latest,
                .options = options,
                .handler = format_procedure_qualified(DatumGetObjectId(arguments.get(2)))};
    require_stream_owner(group.stream);
    if (reserve_name(group, arguments.flag(4)))
        create_group(group);
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_alter_transformation) {
    table::require_writable("alter_transformation()");
    Arguments arguments(fcinfo);
    if (std::optional<Group> group = own_transformation(arguments, false))
        alter(arguments, *group, 1);
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_drop_transformation) {
    table::require_writable("drop_transformation()");
    Arguments arguments(fcinfo);
    if (std::optional<Group> group = own_transformation(arguments, arguments.flag(1)))
        drop_group(*group);
    PG_RETURN_VOID();
}

} // namespace trickle::relay
