// A subscription on a WebSocket: one live query, or several whose results are to be of one snapshot.
//
// The worker stores the results that a write changes in one transaction, so they are mostly level. A subscription whose
// results are not is held up for a moment, and then runs its queries itself.
#pragma once

#include "control/server/routes.hpp"

namespace trickle::control {

/// Each call gives what there is now, as members of a JSON object.
Response serve_subscription(const Request &request, Blame &blame);

/// For the place that a stream of either kind has come to.
void release_subscriptions(std::string_view place, bool is_of_socket);

} // namespace trickle::control
