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

/// Subscribes the consumer to these sources, and mends their capture where it is broken. A new consumer's
/// cursor starts now. Writers of a source are locked out only if its capture is new, wider or broken.
void subscribe(Consumer consumer, std::span<const Interest> interests);

/// Ends its other subscriptions, and the capture of each source that has no more. That locks everyone out of such
/// a source, so it is best done last.
void end_subscriptions(Consumer consumer, std::span<const Oid> except);

/// Ends all its subscriptions, and forgets its cursor.
void unsubscribe(Consumer consumer);

/// Deletes the batches that every subscriber has read. It leaves them for later rather than wait.
void clean_up(Oid source);

} // namespace trickle::feed
