// The roles trickle_viewer, trickle_operator and trickle_admin. They are granted nothing: each function asks for them,
// so they give no access to rows, and no dump depends on them.
#pragma once

#include "pg/roles.hpp"

namespace trickle::pg {

/// Each includes those before it.
enum class Duty { Viewer, Operator, Admin };
inline constexpr const char *duty_roles[] = {"trickle_viewer", "trickle_operator", "trickle_admin"};

/// Whether the current role has it. A superuser has all.
bool has_duty(Duty duty);
void require_duty(Duty duty, const char *action);

/// Runs `work` as it is if the current role has the owner's privileges. For one that only has a duty, it runs as the
/// owner, out of reach of the caller's search path.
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
