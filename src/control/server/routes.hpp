// What a handler answers. Each of these runs in a transaction, as the access token's role, and raises to refuse.
#pragma once

#include "control/server/access_token.hpp"
#include "control/http_module.hpp"

namespace trickle::control {

/// Its strings are in the database's encoding.
struct Request {
    const char *path;
    const char *argument;
    /// This one is bytes.
    std::string_view place;
    bool is_poll;
    AccessToken token;
};

/// What a client is told of an error, besides the error itself.
struct Blame {
    /// The request is sound, and it is the live query that has failed. So it may work later.
    bool is_transient = false;
    /// Among those of a subscription.
    int query = 0;
};

using Response = Reply<std::string_view>;

inline constexpr std::string_view json_type = "application/json";

Response route(const Request &request);

} // namespace trickle::control
