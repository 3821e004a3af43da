// Token issuers: whose JWTs the HTTP server accepts, and as which roles.
#pragma once

#include "control/server/access_token.hpp"

namespace trickle::control {

/// The verdict of the oldest issuer that accepts it, so that a new issuer cannot take over another's users.
Admission admit_jwt(std::string_view token, bool is_poll);

bool has_token_issuers();

} // namespace trickle::control
