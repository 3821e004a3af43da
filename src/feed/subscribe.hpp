// Starting, changing and ending a consumer's subscriptions, and with them the capture of their sources.
#pragma once

#include "feed/source.hpp"

namespace trickle::feed {

struct Interest {
    Oid source;
    const Bitmapset *columns;
    /// False if the table's writer calls record() itself.
    bool uses_triggers;
};

/// Makes these the consumer's only subscriptions, and mends their capture where it is broken. A new consumer's
/// cursor starts now. Writers of a source are locked out only if its capture is new, wider or broken.
void subscribe(Consumer consumer, std::span<const Interest> interests);

/// Ends the consumer's subscriptions, and the capture of each source that has no other.
void unsubscribe(Consumer consumer);

/// Deletes the batches that every subscriber has read. It leaves them for later rather than wait.
void clean_up(Oid source);

} // namespace trickle::feed
