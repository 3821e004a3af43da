// The audit log. A record is written in the transaction of what it tells of, and so stands or falls with that.
#pragma once

#include "pg/values/json.hpp"

namespace trickle::audit {

/// The address of the HTTP client that this process is working for. Null in a session.
inline const char *http_client = nullptr;

/// trickle.audit_retention, in seconds, and trickle.max_audit_records.
inline int retention = 90 * SECS_PER_DAY;
inline int max_audit_records = 100'000;

void install();

struct Record {
    /// Invalid if nobody has been identified.
    Oid actor;
    const char *action;
    const char *target;
    const char *outcome;
    pg::Json details;
};

void record(const Record &entry);

/// Records this call of a SQL function, whose first arguments name its target.
void record(FunctionCallInfo fcinfo, int target_arguments = 1);

} // namespace trickle::audit
