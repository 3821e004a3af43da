// Whose view of the database a result is, and the query as that subscriber may run it.
#pragma once

#include "live/parameters.hpp"
#include "pg/roles.hpp"

namespace trickle::live {

struct Scope {
    Oid role;
    /// name=value, for each of the query's scope settings. One that is not set counts as empty: behind a pool, which
    /// of the two a session shows depends on who has used it before.
    pg::Vector<const char *> settings;

    static Scope of_session(const Definition &definition);
    /// Those that are not empty.
    pg::Vector<const char *> given_settings() const;
    Datum digest() const;
};

void apply_scope(const Definition &definition, const Scope &scope);

/// Runs `work` as the role, read-only, with the query's pinned settings and the scope's, and no other custom setting.
template <class Work>
void run_in_scope(const Definition &definition, const Scope &scope, Work work) {
    pg::run_as(scope.role, [&] {
        apply_scope(definition, scope);
        work();
    });
}

struct Bound {
    /// With its parameters' values, its views and the subscriber's policies.
    Query *query;
    int64 limit;
    /// Changes with the live query, and with any view, policy, function or membership that decides on its rows.
    uint64 policy_version;
    /// The custom settings that it reads by name, and that are not in the scope.
    pg::Vector<const char *> unscoped_settings;
};

/// Within run_in_scope(). Raises if the subscriber lacks any privilege that it takes.
Bound bind(const Definition &definition, const Scope &scope, const Parameters &parameters);

/// Raises if the session has a value for any of them, since its own query would then give other rows.
void require_complete_scope(const Definition &definition, const pg::Vector<const char *> &unscoped_settings);

/// Subscriptions share a result exactly if this is equal.
Datum identity_of(const Definition &definition, const Scope &scope, const Parameters &parameters, const Bound &bound);

} // namespace trickle::live
