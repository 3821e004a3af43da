// Subscriptions, and the notices by which their sessions tell the worker of them. Neither side ever waits for the
// other: where they cross, a result is lost and made again, which costs its subscribers a RESET.
#pragma once

#include "live/definition/definition.hpp"
#include "pg/session/settings.hpp"

namespace trickle::live {

/// Has it be to this identity, and last for another idle timeout, as far as that takes no waiting. False if it
/// is gone.
bool keep_alive(const Definition &definition, int64 id, Datum identity);
/// For the current role. Raises if that has its quota, or if the user has as many as are left for the others.
void add_subscription(const Definition &definition, int64 id, Datum identity, uint64 user);
/// Has it end in a few seconds, unless its subscriber comes back.
void release_subscription(int64 id);
void end_subscription(int64 id);

bool has_subscription(Datum identity);

// These two leave those that are in use.
void end_subscriptions_to(const char *live_query);
/// Returns whether any subscription is left.
bool end_idle_subscriptions();

void post_notice(const char *live_query, Datum identity);
/// Removes them, and returns their identities.
pg::Vector<Datum> take_notices(const char *live_query);
/// The live queries that have any.
pg::Vector<const char *> noticed_queries();

// What one role may have. ALTER ROLE … SET gives it values of its own.

/// trickle.max_live_subscriptions
inline int max_subscriptions = 10'000;
/// trickle.max_live_result, in kilobytes.
inline int max_result = 1024;

inline int64 subscription_quota(Oid role) {
    return pg::login_integer(role, "trickle.max_live_subscriptions", 0, max_subscriptions);
}

/// In bytes.
inline int64 size_quota(Oid role) {
    return int64{1024} * pg::login_integer(role, "trickle.max_live_result", GUC_UNIT_KB, max_result);
}

} // namespace trickle::live
