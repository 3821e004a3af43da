// How the relay reaches the sync layer, which reads some groups itself.
#pragma once

#include "relay/groups/checkpoint.hpp"

namespace trickle::relay {

/// What the views say of a group.
struct Status {
    const char *state;
    const char *reason = nullptr;
};

struct Readers {
    void (*forget)(feed::ConsumerId group);
    Status (*status_of)(const Standing &standing);
    bool (*needs_column)(const Group &group, const Table &table, const Column &column);
    /// The B-tree on the key by which it knows the table's rows, or InvalidOid.
    Oid (*key_index_of)(const Group &group, Oid table);
    /// False if its changes could be computed again from the tables.
    bool (*keeps_every_change)(const Group &group);
};

inline Readers readers;

} // namespace trickle::relay
