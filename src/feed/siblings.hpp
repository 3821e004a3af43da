// A new partition or child is captured by the command that adds it, which has it locked anyway. Left to a refresh,
// that would have to wait for its writers, and they for the refresh.
#pragma once

#include "pg/server.hpp"

namespace trickle::feed {

/// In each family that the relation belongs to, whoever subscribes to all the other tables is subscribed to those
/// that this transaction has added. That is a guess at who reads the parent; a consumer ends what it does not want.
void extend_subscriptions(Oid relation);

} // namespace trickle::feed
