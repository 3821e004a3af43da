// Running work as another role.
#pragma once

#include "pg/session/settings.hpp"

namespace trickle::pg {

Oid owner_of(Oid relation);
/// Raises unless the current role owns the relation.
void require_owner(Oid relation);
/// The superuser who owns the extension's private objects.
Oid extension_owner();

/// Runs `work` as `role`, security-restricted. Settings that it changes go back afterwards, as does the role;
/// after an error the abort sees to both.
template <class Work>
void run_as(Oid role, Work &&work) {
    Oid outer_role;
    int outer_context;
    GetUserIdAndSecContext(&outer_role, &outer_context);
    SetUserIdAndSecContext(role, outer_context | SECURITY_RESTRICTED_OPERATION);
    int settings_level = NewGUCNestLevel();
    work();
    AtEOXact_GUC(false, settings_level);
    SetUserIdAndSecContext(outer_role, outer_context);
}

template <class Work>
void run_as_extension_owner(Work &&work) {
    run_as(extension_owner(), [&] {
        set_locally("search_path", "pg_catalog, pg_temp");
        work();
    });
}

// The roles trickle_viewer, trickle_operator and trickle_admin. They are granted nothing: each function asks for them,
// so they give no access to rows, and no dump depends on them.

/// Each includes those before it.
enum class AdminRole { Viewer, Operator, Admin };
inline constexpr const char *admin_role_names[] = {"trickle_viewer", "trickle_operator", "trickle_admin"};

/// Whether the current role has it. A superuser has all.
bool has_admin_role(AdminRole admin_role);
void require_admin_role(AdminRole admin_role, const char *action);

/// Runs `work` as it is if the current role has the owner's privileges. For one that only has an admin role, it runs as
/// the owner, out of reach of the caller's search path.
template <class Work>
void act_for(Oid owner, Work work) {
    if (has_privs_of_role(GetUserId(), owner))
        return work();
    run_as(owner, [&] {
        set_locally("search_path", "pg_catalog, pg_temp");
        work();
    });
}

} // namespace trickle::pg
