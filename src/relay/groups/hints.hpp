// What reading has found out about a group, or about one seat of a partitioned group. Reading writes nothing, so this
// is in shared memory: a restart forgets it, and so may another's taking its place.
#pragma once

#include "relay/delivery/change.hpp"

namespace trickle::relay {

struct Hint {
    /// The last position of which anything has been delivered.
    int64 delivered = 0;
    /// The same, but those count too that had nothing to deliver.
    int64 reached = 0;
    /// Where the latest page began, or the latest rejected change stands.
    Place page = {};
    /// Where a decoding failure has stopped the group.
    int64 failed_at = 0;
    /// That failure hides a change to rows, and not just some of their columns.
    bool lacks_rows = false;
    /// Or it is one of the group's condition.
    bool is_undecided = false;
    /// When anything was last delivered.
    TimestampTz read_at = 0;
    /// Of a seat: the lease of which the rest tells everything, or zero. Negated once its share is being taken away.
    int64 token = 0;
};

void request_hint_memory();

void change_hint(Oid key, void (*change)(void *, Hint &), void *argument);

/// Calls `change(hint)` under a spinlock, and returns the result.
template <class Change>
Hint change_hint(Oid key, Change change) {
    Hint result;
    auto both = [&](Hint &hint) {
        change(hint);
        result = hint;
    };
    change_hint(
        key, [](void *work, Hint &hint) { (*static_cast<decltype(both) *>(work))(hint); }, &both);
    return result;
}

Hint get_hint(Oid key);

} // namespace trickle::relay
