// The arguments of the relay's SQL functions, and who may pass them.
#pragma once

#include "pg/session/roles.hpp"
#include "relay/groups/group.hpp"
#include "table/arguments.hpp"

namespace trickle::relay {

class Arguments : public table::Arguments {
  public:
    using table::Arguments::Arguments;

    /// Empty for null.
    std::optional<bool> is_paused(int number) const;

    /// Each once.
    pg::Vector<Oid> tables(int number) const;
    Oid stream(int number) const;
    /// The first two name a stream that the current role may read, and one of its groups. An admin role can do instead.
    Oid readable_stream(std::optional<pg::AdminRole> admin_role = {}) const;
    Group group(std::optional<pg::AdminRole> admin_role = {}) const;
    /// One that is no transformation.
    Group consumers_group() const;
};

/// Whether the current role owns the group or its stream.
bool is_group_owner(const Group &group);
void require_group_owner(const Group &group);

/// Those of any stream that the current role may read.
pg::Vector<Group> readable_groups_named(const char *name);

/// For a group whose name is unique in the database. Returns whether it is free, and keeps it so.
bool reserve_name(const Group &group, bool is_excused);
/// The one of that name and kind, if there is one. Raises if it is on another stream.
std::optional<Group> find_replaced(const Group &group);

} // namespace trickle::relay
