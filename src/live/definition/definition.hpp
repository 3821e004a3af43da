// A live query is a SQL function in the schema trickle_live. Its first statement selects the carrier that
// describes it, and its second is the query. So the server guards what it uses, follows renames, and gives it an owner,
// grants and a place in dumps.
#pragma once

#include "core/scheduling/schedule.hpp"
#include "pg/values/options.hpp"

namespace trickle::live {

inline constexpr const char *live_schema = "trickle_live";
inline constexpr const char *live_options[] = {"elements",      "idle_timeout",   "max_limit", "repair_interval",
                                               "replay_events", "scope_settings", "timeout",   "token_ttl"};

struct Definition {
    const char *name;
    Oid function = InvalidOid;
    Oid owner = InvalidOid;
    /// Changes with anything but the name, the owner and the grants.
    uint64 fingerprint = 0;
    Query *query;
    pg::Vector<Oid> parameter_types;

    const char *text;
    pg::Vector<const char *> key;
    pg::Options options;
    /// name=value, for the pinned settings.
    pg::Vector<const char *> settings;
    /// The aliases of the element tables that it uses. Empty unless it is a graph query.
    pg::Vector<const char *> graph_elements;

    // What the options come to.
    pg::Vector<const char *> scope_settings = {};
    /// Zero unless LIMIT may be a parameter.
    int max_limit = 0;
    int replay_events = 0;
    int timeout_milliseconds = 0;
    core::Microseconds token_ttl = 0;
    core::Microseconds idle_timeout = 0;
    /// Empty for the default, which depends on whether it is polled.
    std::optional<core::Microseconds> repair_interval = {};

    bool has_scope_setting(const char *setting) const {
        return std::ranges::any_of(scope_settings, [&](const char *own) { return pg_strcasecmp(own, setting) == 0; });
    }
    bool is_graph() const { return !graph_elements.empty(); }
};

/// Invalid if there is none.
Oid find_function(const char *name);

/// Raises unless the function is one that store_function() could have made.
Definition definition_in(Oid function);
Definition get_definition(const char *name);

/// Replaces the definition's function, or makes one that the current role owns and nobody is granted. It sets the
/// fields that it finds out.
void store_function(Definition &definition);
/// Whether storing the other would change no more than how it is spelled.
bool is_same_definition(const Definition &stored, Definition other);

/// Raises unless the current role may subscribe.
void require_grant(const Definition &definition);

} // namespace trickle::live
