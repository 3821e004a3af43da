// One round of the relay for one stream: it gives positions to the transactions that have committed since the last.
#pragma once

#include "relay/streams/stream.hpp"
#include "relay/schemas/shape.hpp"

namespace trickle::relay {

struct Ordered {
    bool has_news = false;
    /// It has left something for another round.
    bool has_more = false;
    /// It has something to insert that waits for a reader, or for a lock.
    bool has_insertions = false;
};

/// The caller holds the Order lock. Raises TK001 if changes have been lost.
Ordered order_transactions(const Stream &stream);

/// For a stream whose capture has just been mended: orders what is left of the transactions before `to`. Some may be
/// incomplete, so they go behind a gap.
void order_remains(const Stream &stream, const core::Frontier &to, const Shape &shape);

} // namespace trickle::relay
