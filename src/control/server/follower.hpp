// A live query that an HTTP client follows.
#pragma once

#include "control/server/routes.hpp"
#include "live/subscribers/delivery.hpp"

namespace trickle::control {

struct Follower {
    /// Takes on the access token's settings, and raises unless that is for what is asked. It subscribes unless there is
    /// a resume token. That and `parameters`, a JSON array, may be empty.
    static Follower admit(const Request &request, const char *name, const char *parameters,
                          std::string_view resume_token, const live::TokenSigner &signer, Blame &blame);

    /// Raises if nothing may be delivered now.
    live::Deliveries deliver(const Request &request, const live::TokenSigner &signer,
                             const core::Frontier &wanted) const;

    live::Subscriber subscriber;
    live::Token token;
};

/// As a JSON object with no line break.
void append_event(StringInfo out, const live::Delivery &event);
/// For Reply::watches.
void append_watch(StringInfo out, const live::Deliveries &found);

/// GET /live/NAME, as server-sent events. Each call gives what there is now.
Response stream_events(const Request &request, Blame &blame);

} // namespace trickle::control
