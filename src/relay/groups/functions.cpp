// The SQL functions that manage groups and transformations: arguments in, results out.
#include "audit/audit.hpp"
#include "relay/arguments.hpp"
#include "relay/control.hpp"
#include "relay/groups/lifecycle.hpp"
#include "table/refresh/refresh.hpp"
#include "relay/groups/backlog.hpp"
#include "pg/session/locks.hpp"

namespace trickle::relay {

namespace {

constexpr const char *all_options[] = {
    "tables",           "columns",           "keys",     "ops",      "where",    "partitions", "partition_by",
    "on_schema_change", "on_decode_failure", "callback", "max_rows", "on_error", "timeout",    "start"};
constexpr std::span<const char *const> group_options = std::span(all_options).first(10);
constexpr std::span<const char *const> transformation_options = std::span(all_options).first(13);
/// A new group has no checkpoint to start from.
constexpr std::span<const char *const> first_starts = std::span(start_names).first(3);

/// Runs `work` if the current role owns the group; or, as the stream's owner, if it has the admin role.
template <class Work>
void manage(const Group &group, std::optional<pg::AdminRole> admin_role, Work work) {
    if (!is_group_owner(group) && admin_role && pg::has_admin_role(*admin_role))
        return pg::act_for(pg::owner_of(group.stream), work);
    require_group_owner(group);
    work();
}

/// What does for ownership in a call that has its status, and then its options, at this argument.
std::optional<pg::AdminRole> role_to_alter(const Arguments &arguments, int status) {
    return arguments.has(status + 1) ? std::nullopt : std::optional(pg::AdminRole::Operator);
}

void require_confirmation(const Arguments &arguments, int number, const Group &group, const char *consequence) {
    if (!arguments.has(number) || strcmp(arguments.string(number), group.name) != 0)
        arguments.refuse(number, psprintf("it is not the %s's name", group.kind()),
                         psprintf("%s To confirm it, give the %s's name again.", consequence, group.kind()));
}

void alter(const Arguments &arguments, const Group &group, int status) {
    std::optional<pg::Options> options;
    if (arguments.has(status + 1))
        options = arguments.options(status + 1, group.handler ? transformation_options : group_options);
    manage(group, role_to_alter(arguments, status), [&] { alter_group(group, arguments.is_paused(status), options); });
}

std::optional<Group> own_transformation(const Arguments &arguments, bool may_be_missing,
                                        std::optional<pg::AdminRole> admin_role = {}) {
    std::optional<Group> found = find_named(arguments.string(0));
    if (found && !found->handler)
        found.reset();
    if (!found)
        pg::report_missing("transformation", arguments.string(0), may_be_missing);
    else if (!admin_role || !pg::has_admin_role(*admin_role))
        require_stream_owner(found->stream);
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
    pg::lock_name(group.stream, group.name);
    pg::IfTaken if_taken = arguments.if_taken(4, 5);
    std::optional<Group> old = find_group(group.stream, group.name);
    bool is_group = old && !old->handler && !old->is_sync;
    if (is_group && if_taken == pg::IfTaken::Replace) {
        require_group_owner(*old);
        if (replace_group(*old, group))
            audit::record(fcinfo, 2);
    } else if (old) {
        pg::report_taken(old->kind(), group.name, is_group && if_taken == pg::IfTaken::Skip);
    } else {
        audit::record(fcinfo, 2);
        create_group(group);
    }
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_alter_group) {
    table::require_writable("alter_group()");
    audit::record(fcinfo, 2);
    Arguments arguments(fcinfo);
    alter(arguments, arguments.group(role_to_alter(arguments, 2)), 2);
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_reset_group) {
    table::require_writable("reset_group()");
    audit::record(fcinfo, 2);
    Arguments arguments(fcinfo);
    Group group = arguments.group(pg::AdminRole::Admin);
    manage(group, pg::AdminRole::Admin, [&] {
        auto start = static_cast<Start>(arguments.keyword(2, start_names));
        require_confirmation(arguments, 3, group, "A reset skips or repeats changes.");
        if (arguments.has(4) != (start == Start::Position || start == Start::Time))
            arguments.refuse(4, "it does not go with this start",
                             "Give it with POSITION and TIME, and only with those.");
        reset_group(group, start, arguments.has(4) ? arguments.string(4) : nullptr);
    });
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_backfill_group) {
    table::require_writable("backfill_group()");
    audit::record(fcinfo, 2);
    Arguments arguments(fcinfo);
    Group group = arguments.group(pg::AdminRole::Admin);
    pg::Vector<Oid> tables = arguments.tables(2);
    if (tables.empty())
        arguments.refuse(2, "it is empty", "Name at least one table.");
    manage(group, pg::AdminRole::Admin, [&] { backfill_group(group, tables); });
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_drop_group) {
    table::require_writable("drop_group()");
    Arguments arguments(fcinfo);
    if (arguments.flag(2) && (!find_stream(arguments.string(0)) ||
                              !find_group(arguments.readable_stream(pg::AdminRole::Admin), arguments.string(1)))) {
        pg::report_missing("group", arguments.string(1), true);
        PG_RETURN_VOID();
    }
    audit::record(fcinfo, 2);
    Group group = arguments.group(pg::AdminRole::Admin);
    bool needs_confirmation = arguments.has(3) || !is_group_owner(group);
    manage(group, pg::AdminRole::Admin, [&] {
        if (needs_confirmation || has_backlog(group))
            require_confirmation(arguments, 3, group,
                                 "Its readers lose their place, and the changes that they have yet to read.");
        drop_group(group);
    });
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_create_transformation) {
    table::require_writable("create_transformation()");
    Arguments arguments(fcinfo);
    pg::Options options = arguments.options(3, all_options);
    Group group{.stream = arguments.stream(1),
                .name = arguments.new_name(0),
                .start =
                    options.has("start") ? static_cast<Start>(options.keyword("start", first_starts)) : Start::Latest,
                .options = options,
                .handler = format_procedure_qualified(DatumGetObjectId(arguments.get(2)))};
    require_stream_owner(group.stream);
    pg::IfTaken if_taken = arguments.if_taken(4, 5);
    if (std::optional<Group> old = if_taken == pg::IfTaken::Replace ? find_replaced(group) : std::nullopt) {
        if (replace_group(*old, group))
            audit::record(fcinfo);
    } else if (reserve_name(group, if_taken == pg::IfTaken::Skip)) {
        audit::record(fcinfo);
        create_group(group);
    }
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_alter_transformation) {
    table::require_writable("alter_transformation()");
    audit::record(fcinfo);
    Arguments arguments(fcinfo);
    if (std::optional<Group> group = own_transformation(arguments, false, role_to_alter(arguments, 1)))
        alter(arguments, *group, 1);
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_drop_transformation) {
    table::require_writable("drop_transformation()");
    Arguments arguments(fcinfo);
    if (std::optional<Group> group = own_transformation(arguments, arguments.flag(1))) {
        if (arguments.has(2) || has_backlog(*group))
            require_confirmation(arguments, 2, *group,
                                 "The changes that it has yet to apply, or has in quarantine, are lost.");
        audit::record(fcinfo);
        drop_group(*group);
    }
    PG_RETURN_VOID();
}

} // namespace trickle::relay
