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
    Place start = {};

    /// For one that was to stop at its first row: there is nothing for the group up to here.
    int64 empty_through() const { return rows > 0 ? last_position - 1 : place.passed(); }
};

/// What the group has acknowledged.
Place cursor_of(const Standing &standing);

/// Delivers what follows both `after` and the cursor. Without `may_call`, it stops where it would call the callback.
Delivered deliver(const Standing &standing, Place after, bool may_call, Sink sink);

/// Only as far as the first row, which nobody gets.
Delivered peek_next(const Standing &standing, Place after = {});

/// Whether the group gets more of the transaction after this place in it, even if it has acknowledged that.
bool has_rest_of_transaction(Standing standing, Place place);

/// Returns the hint as it is then.
Hint note_delivery(const Standing &standing, const Delivered &delivered);

} // namespace trickle::relay
