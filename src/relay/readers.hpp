// How the relay reaches the layer above it, which reads some groups itself.
#pragma once

#include "relay/checkpoint.hpp"

namespace trickle::relay {

/// What the views say of a group.
struct Status {
    const char *state;
    const char *reason = nullptr;
};

/// Where a group may have changes that could not be computed again from the tables.
enum class Backlog { Dispensable, InStream, Quarantined };

struct Readers {
    /// Called about once a second, in a transaction, for each group that has a reader.
    void (*look_after)(const Group &group);
    /// Positions have been given out. It must not raise.
    void (*announce_news)();
    void (*forget)(feed::Consumer group);
    Status (*status_of)(const Standing &standing);
    bool (*needs_column)(const Group &group, const Table &table, const Column &column);
    Backlog (*backlog_of)(const Group &group);
};

inline Readers readers;

} // namespace trickle::relay
