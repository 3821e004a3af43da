// Starting, changing and ending a consumer's subscriptions, and with them the capture of their sources.
#pragma once

#include "feed/source.hpp"
#include "pg/server.hpp"

namespace trickle::feed {

struct Interest {
    Oid source;
    const Bitmapset *columns;
    /// How to capture it, if nobody does yet.
    Method method;
    /// The table through which it is read, if it is a partition or a child.
    Oid parent = InvalidOid;
    /// In all the columns that it will ever have, and in the order of its changes, from now on.
    bool is_ordered = false;
    Route route = {};
};

/// For a new member of a family: WAL if that is asked for for all those that are captured already.
Method method_for_new(std::span<const Oid> family);

/// Subscribes the consumer to these sources, and mends their capture where it is broken. A new consumer's
/// cursor starts now. Writers of a source are locked out only if its capture is new, wider or broken. With
/// `has_long_work` that is done ahead, where it can be.
void subscribe(ConsumerId consumer, std::span<const Interest> interests, bool has_long_work = false);
/// The part of that which starts, widens or mends capture. The caller has the sources' Feed locks.
void provide_capture(std::span<const Interest> interests);
/// Whether it was captured ahead, for a subscriber that has not committed or never will.
bool is_unclaimed(const Source &source);

/// For a consumer that wants the order of changes: from now on it can do without these columns, and needs all others.
/// If it needs more than before, the source's writers are locked out. Needing less waits for nothing, and may be put
/// off for that.
void omit_columns(Subscription subscription, Bitmapset *omitted);

/// Ends its subscriptions but to these, which are sorted. It locks no source: the capture of one that has no more is
/// left idle, for the janitor to remove.
void end_subscriptions(ConsumerId consumer, std::span<const Oid> except);

/// Ends all its subscriptions, removes the capture that nobody needs any more, and forgets its cursor.
void unsubscribe(ConsumerId consumer);

/// Removes the capture of a table that is gone with nothing left to read, or that nobody reads or has asked to have
/// decoded. Returns false if the table is busy.
bool remove_if_unused(Oid source);

// A new partition or child is captured by the command that adds it, which has it locked anyway. Left to a refresh,
// that would have to wait for its writers, and they for the refresh.

/// In each family that the relation belongs to, whoever subscribes to all the other tables is subscribed to those
/// that this transaction has added. That is a guess at who reads the parent; a consumer ends what it does not want.
void extend_subscriptions(Oid relation);

} // namespace trickle::feed
