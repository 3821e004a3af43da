// What one role may have. ALTER ROLE … SET gives it values of its own.
#pragma once

#include "pg/settings.hpp"

namespace trickle::live {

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
