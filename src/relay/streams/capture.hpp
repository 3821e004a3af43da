// Subscribing a stream to the feed of its tables.
#pragma once

#include "feed/buffers/buffer.hpp"
#include "relay/schemas/shape.hpp"

namespace trickle::relay {

/// The stream's tables now. Raises unless its owner may read them all.
Shape present_shape(const Stream &stream, Snapshot snapshot);
/// The same, with a snapshot of its own.
Shape present_shape(const Stream &stream);

/// Subscribes to those of the shape's leaves that it has no subscription to, and returns them.
pg::Vector<Oid> subscribe_to_new(Oid stream, const Shape &shape);

/// Starts the stream's history, or starts it anew because changes were lost: it mends the capture, and leaves a
/// gap. The caller holds the Order and Retain locks.
void begin_history(const Stream &stream, const char *reason);

} // namespace trickle::relay
