// Starting, changing and ending a consumer's subscriptions, and with them the capture of their sources.
#pragma once

#include "feed/source.hpp"

namespace trickle::feed {

struct Interest {
    Oid source;
    const Bitmapset *columns;
    /// How to capture it, if nobody does yet.
    Method method;
};

/// Subscribes the consumer to these sources, and mends their capture where it is broken. A new consumer's
/// cursor starts now. Writers of a source are locked out only if its capture is new, wider or broken.
void subscribe(Consumer consumer, std::span<const Interest> interests);

enum class Waiting { ForWriters, Never };

/// Ends its other subscriptions, and the capture of each source that has no more. That locks out the writers of such
/// a source, so it is best done last. Where it does not wait for them, the triggers stay, idle, until the janitor
/// comes.
void end_subscriptions(Consumer consumer, std::span<const Oid> except, Waiting waiting);

/// Ends all its subscriptions, and forgets its cursor.
void unsubscribe(Consumer consumer);

/// Removes the capture of a table that is gone, or that nobody reads or has asked to have decoded. Returns false if
/// the table is busy.
bool remove_if_unused(Oid source);

} // namespace trickle::feed
