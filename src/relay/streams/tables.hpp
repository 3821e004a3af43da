// Which tables a stream has, and whether it may.
#pragma once

#include "relay/streams/stream.hpp"

namespace trickle::relay {

/// A table under whose name changes are delivered: its own, its partitions' and its children's.
struct Root {
    Oid table;
    /// Null for all.
    Bitmapset *published = nullptr;
};

/// In order of OID. Raises if the stream's publication is missing, or one that a stream cannot follow.
pg::Vector<Root> roots_of(const Stream &stream);

/// Raises unless the stream's owner may read every row of the table. One that has been dropped passes.
void require_readable(Oid stream, Oid table);

void require_capturable(Oid leaf);
/// Raises unless the stream's owner may have the changes of the table captured, and so those of its partitions.
void require_may_capture(Oid stream, Oid root);

} // namespace trickle::relay
