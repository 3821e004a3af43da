// What a session says about who is connected. Policies can ask in ways that no look at their text finds, so work that
// is done for a role gets the same answers whoever does it.
#pragma once

#include "pg/session/roles.hpp"

namespace trickle::pg {

/// The hidden setting behind as_session_of(). It is a setting so that parallel workers get it too.
inline constexpr const char *hides_client_name = "trickle.hides_client";
extern bool hides_client;
void assign_hides_client(bool is_hidden, void *);

/// For a background process, whose own user is a superuser: makes `role` the session's user, until it is called again
/// with InvalidOid. No abort undoes it.
void become(Oid role);

void as_session_of(Oid role, void (*work)(void *), void *argument);

/// Runs `work` as if `role` had logged in, with no SET ROLE, application_name or address. The current role stays.
template <class Work>
void as_session_of(Oid role, Work work) {
    as_session_of(
        role, [](void *argument) { (*static_cast<Work *>(argument))(); }, &work);
}

/// run_as(), for work that runs the role's own code, which may read any table.
template <class Work>
void run_logged_in_as(Oid role, Work work) {
    as_session_of(role, [&] { run_as(role, work); });
}

} // namespace trickle::pg
