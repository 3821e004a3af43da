#include "relay/arguments.hpp"

#include "relay/control.hpp"
#include "pg/session/locks.hpp"
#include "pg/catalog/guards.hpp"

namespace trickle::relay {

std::optional<bool> Arguments::is_paused(int number) const {
    constexpr const char *statuses[] = {"ACTIVE", "PAUSED"};
    return has(number) ? std::optional(keyword(number, statuses) == 1) : std::nullopt;
}

pg::Vector<Oid> Arguments::tables(int number) const {
    if (array_contains_nulls(DatumGetArrayTypeP(get(number))))
        refuse(number, "one is null", "Name a table in each element.");
    pg::Vector<Oid> tables;
    for (Oid table : pg::oid_array_items(get(number))) {
        if (!pg::exists(table))
            refuse(number, psprintf("there is no table with OID %u", table), "Name a table in each element.");
        tables.intern(table);
    }
    return tables;
}

Oid Arguments::stream(int number) const {
    std::optional<Stream> found = find_stream(string(number));
    if (!found)
        pg::report_missing("stream", string(number), false);
    return found.value_or(Stream{}).view;
}

Oid Arguments::readable_stream(std::optional<pg::AdminRole> admin_role) const {
    Oid view = stream(0);
    if (!admin_role || !pg::has_admin_role(*admin_role))
        require_reader(view);
    return view;
}

Group Arguments::group(std::optional<pg::AdminRole> admin_role) const {
    std::optional<Group> found = find_group(readable_stream(admin_role), string(1));
    if (!found)
        pg::report_missing("group", string(1), false);
    else if (found->is_sync)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE), errmsg("%s is not a group", found->description()),
                errhint("A %s has functions of its own.", found->kind()));
    return found.value_or(Group{});
}

Group Arguments::consumers_group() const {
    Group found = group();
    if (found.handler)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE), errmsg("only its handler reads for %s", found.description()),
                errhint("Create a group of your own."));
    return found;
}

bool is_group_owner(const Group &group) {
    return (OidIsValid(group.owner) && has_privs_of_role(GetUserId(), group.owner)) ||
           pg::owns(RelationRelationId, group.stream);
}

void require_group_owner(const Group &group) {
    if (!is_group_owner(group))
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE), errmsg("must be owner of %s", group.description()),
                errhint("Do this as the role that created it, or as the stream's owner."));
}

pg::Vector<Group> readable_groups_named(const char *name) {
    pg::Vector<Group> groups = all_groups();
    groups.keep_if([&](const Group &group) {
        return group.is_plain() && strcmp(group.name, name) == 0 && pg::is_granted_select(group.stream);
    });
    return groups;
}

std::optional<Group> find_replaced(const Group &group) {
    std::optional<Group> old = find_named(group.name);
    if (!old || strcmp(old->kind(), group.kind()) != 0)
        return std::nullopt;
    if (old->stream != group.stream)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("cannot move %s \"%s\" to another stream", old->kind(), old->name),
                errhint("Its place is in the one that it has. Drop it, and create it again."));
    return old;
}

bool reserve_name(const Group &group, bool is_excused) {
    pg::lock_name(InvalidOid, group.name);
    pg::lock_name(group.stream, group.name);
    std::optional<Group> old = find_named(group.name);
    if (old || (old = find_group(group.stream, group.name)))
        pg::report_taken(old->kind(), group.name, is_excused && strcmp(old->kind(), group.kind()) == 0);
    return !old;
}

} // namespace trickle::relay
