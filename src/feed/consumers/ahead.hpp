// Starting or widening capture locks out the table's writers until the transaction ends. So a subscriber that has long
// work ahead of it has a worker do that, in a transaction of its own. If the subscriber then rolls back, the janitor
// ends the capture.
#pragma once

#include "feed/consumers/subscribe.hpp"
#include "worker/task.hpp"

namespace trickle::feed {

extern const worker::Kind capturing;

/// The caller has each source's Feed lock, and has checked its privileges. What no worker can do, as for a table that
/// this transaction has made or written to, is left undone.
void capture_ahead(std::span<const Interest> unmet);

} // namespace trickle::feed
