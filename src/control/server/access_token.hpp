#pragma once

#include "pg/values/options.hpp"

namespace trickle::control {

struct AccessToken {
    Oid role;
    /// If it has any key, the token is good only for live queries.
    pg::Options scope;
};

/// Empty unless it is one of this database's, in force, and made by a role that may still act as its role.
std::optional<AccessToken> find_access_token(std::string_view token);

bool has_access_tokens();

} // namespace trickle::control
