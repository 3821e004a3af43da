#include "pg/duties.hpp"

namespace trickle::pg {

bool has_duty(Duty duty) {
    return superuser() ||
           std::ranges::any_of(std::span(duty_roles).subspan(static_cast<int>(duty)), [](const char *name) {
               Oid role = get_role_oid(name, true);
               return OidIsValid(role) && has_privs_of_role(GetUserId(), role);
           });
}

void require_duty(Duty duty, const char *action) {
    if (!has_duty(duty))
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE), errmsg("permission denied to %s", action),
                errhint("That takes the role %s.", duty_roles[static_cast<int>(duty)]));
}

/// Null for none.
TRICKLE_SQL_FUNCTION(trickle_duty) {
    for (Duty duty : {Duty::Admin, Duty::Operator, Duty::Viewer})
        if (has_duty(duty))
            return CStringGetTextDatum(duty_roles[static_cast<int>(duty)]);
    PG_RETURN_NULL();
}

} // namespace trickle::pg
