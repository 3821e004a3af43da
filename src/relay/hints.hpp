// What reading has found out about a group. Reading writes nothing, so this is in shared memory: a restart forgets
// it, and so may another group's taking its place.
#pragma once

#include "feed/source.hpp"

namespace trickle::relay {

struct Hint {
    /// The last position of which anything has been delivered.
    int64 delivered = 0;
    /// Where a decoding failure has stopped the group.
    int64 failed_at = 0;
    /// That failure hides a change to rows, and not just some of their columns.
    bool lacks_rows = false;
    /// When anything was last delivered.
    TimestampTz read_at = 0;
};

void request_hint_memory();

Hint get_hint(feed::ConsumerId group);
void store_hint(feed::ConsumerId group, const Hint &hint);

} // namespace trickle::relay
