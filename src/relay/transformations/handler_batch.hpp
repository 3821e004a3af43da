// What a transformation's handler is given: a JSON array with an object for each row of trickle.read_stream().
#pragma once

#include "relay/delivery/delivery.hpp"

namespace trickle::relay {

struct HandlerBatch {
    pg::Vector<Jsonb *> changes = {};
    /// It is within a transaction only if that is too large for one batch.
    Place end = {};

    /// Of the first `count` changes.
    Datum array(int count) const;
    Datum array() const { return array(changes.size()); }
    const char *change_id(int index) const;
};

/// Whole transactions until it has `max_rows` changes. Raises if the group is stopped within the first.
HandlerBatch collect_batch(const Standing &standing, Place after, int max_rows);

} // namespace trickle::relay
