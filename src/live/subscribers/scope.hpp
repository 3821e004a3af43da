// Whose view of the database a result is, and the query as that subscriber may run it.
#pragma once

#include "live/definition/parameters.hpp"
#include "pg/session/roles.hpp"

namespace trickle::live {

/// Where PostgREST puts the claims of a JWT. It counts as a scope setting of every live query, but tokens outlast its
/// value, which changes whenever a JWT is renewed.
inline constexpr const char *claims_setting = "request.jwt.claims";

struct Scope {
    Oid role;
    /// name=value, for those of the scope settings that are set, and of the others that the query reads by name.
    pg::Vector<const char *> settings;

    static Scope of_session(const Definition &definition);
    /// For tokens. A scope setting that is not set counts as empty here: behind a pool, which of the two a session
    /// shows depends on who has used it before.
    Datum digest(const Definition &definition) const;
    /// Tells the users of a role apart: by a JWT's subject, the custom settings, or the HTTP client's address. Zero if
    /// none of them does.
    uint64 user(const Definition &definition) const;
};

void apply_scope(const Definition &definition, const Scope &scope);

/// Runs `work` as the role, read-only, with the query's pinned settings and the scope's, and no other custom setting.
template <class Work>
void run_in_scope(const Definition &definition, const Scope &scope, Work work) {
    pg::run_as(scope.role, [&] {
        apply_scope(definition, scope);
        // From PostgreSQL 16 the setting cannot be changed for a while. An abort puts the variable back.
        bool was_read_only = std::exchange(XactReadOnly, true);
        work();
        XactReadOnly = was_read_only;
    });
}

struct Bound {
    /// With its parameters' values, its views and the subscriber's policies.
    Query *query;
    int64 limit;
    /// Changes with the live query, and with any view, policy, function or membership that decides on its rows.
    uint64 policy_version;
    /// Those that it, or a function that it may call, reads by name.
    pg::Vector<const char *> settings = {};
    /// Those that its functions, or a policy's, call by name.
    pg::Vector<const char *> session_functions = {};
};

/// Within run_in_scope(). Raises if the subscriber lacks any privilege that it takes.
Bound bind(const Definition &definition, const Scope &scope, const Parameters &parameters);

/// Adds to the scope the settings that the query reads beyond it. Raises if the session has a value of its own for one,
/// or another session_user or address than a requery would have, since the subscriber's own query would then give other
/// rows.
void complete_scope(const Definition &definition, const Bound &bound, Scope &scope);

/// Subscriptions share a result exactly if this is equal.
Datum identity_of(const Definition &definition, const Scope &scope, const Parameters &parameters, const Bound &bound);

} // namespace trickle::live
