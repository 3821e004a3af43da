// Two answers cannot be hidden as identity.hpp hides the rest: pg_backend_pid(), and whether system_user is null.
// A policy can ask for them where no look at its text finds it, so the call itself is refused.
#pragma once

#include "pg/server.hpp"

namespace trickle::pg {

void install_policy_guard();

void with_policy_guard(void (*work)(void *), void *argument);

/// Once `work` reads a table with row security, it raises at a call of either. The triggers that it fires may call
/// them.
template <class Work>
void with_policy_guard(Work work) {
    with_policy_guard([](void *argument) { (*static_cast<Work *>(argument))(); }, &work);
}

/// Within with_policy_guard(): for a table whose rows may come from elsewhere than a scan of it.
void guard_policies_of(Oid table);

} // namespace trickle::pg
