// What a handler answers. Each of these runs in a transaction, as the access token's role, and raises to refuse.
#pragma once

#include "control/server/access_token.hpp"
#include "control/http_module.hpp"

namespace trickle::control {

/// Its strings are in the database's encoding.
struct Request {
    const char *path;
    const char *argument;
    const char *last_event_id;
    bool is_poll;
    AccessToken token;
};

using Response = Reply<std::string_view>;

inline constexpr std::string_view json_type = "application/json";

Response route(const Request &request);

/// GET /live/NAME
Response follow_live_query(const Request &request);

} // namespace trickle::control
