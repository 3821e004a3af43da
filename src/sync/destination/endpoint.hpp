// A foreign server as one role may reach it: its module, and the options of the server and the user mapping.
#pragma once

#include "pg/values/values.hpp"
#include "trickle_destination.h"

namespace trickle::sync {

struct Endpoint {
    const char *name;
    const TrickleDestination *module;
    /// DefElems.
    List *options;
    bool is_trusted;
    Oid server = InvalidOid;

    /// Raises unless the server is a destination on which the role has USAGE.
    static Endpoint of(Oid server, Oid role);
    /// Whether the server exists and keeps one row for each key. It needs no privilege.
    static bool is_copy(Oid server);

    void require_reconciliation() const;
    bool can(uint32 capability) const { return (module->capabilities & capability) != 0; }
    /// Null if it is not set.
    const char *option(const char *option_name) const;
    /// Changes with anything that calls for a new connection.
    uint64 digest() const;
    /// A module's message in the database's encoding, with no secret in it, and not too long.
    const char *fit_to_show(const char *message) const;
};

} // namespace trickle::sync
