// Running work as another role.
#pragma once

#include "pg/settings.hpp"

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

/// For a background process, whose own user is a superuser: makes `role` the session's user, until it is called again
/// with InvalidOid. No abort undoes it.
void become(Oid role);

template <class Work>
void run_as_extension_owner(Work &&work) {
    run_as(extension_owner(), [&] {
        set_locally("search_path", "pg_catalog, pg_temp");
        work();
    });
}

} // namespace trickle::pg
