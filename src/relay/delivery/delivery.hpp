// Reading a stream for a group: its snapshot, then its transactions and markers. It writes nothing.
#pragma once

#include "relay/delivery/writer.hpp"
#include "relay/groups/policy.hpp"

namespace trickle::relay {

struct Delivered {
    /// Where to go on from.
    Place place;
    int64 rows = 0;
    /// Of the last row.
    int64 last_position = 0;
    /// The sink wanted no more.
    bool is_full = false;
    std::optional<Stop> stop = {};
};

/// What the group has acknowledged.
Place cursor_of(const Standing &standing);

/// Delivers what follows both `after` and the cursor. Without `may_call`, it stops where it would call the callback.
Delivered deliver(const Standing &standing, Place after, bool may_call, Sink sink);

/// For the views.
void note_delivery(const Group &group, const Delivered &delivered);

} // namespace trickle::relay
