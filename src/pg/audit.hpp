// The audit log. A record is written in the transaction of what it tells of, and so stands or falls with that.
#pragma once

#include "pg/json.hpp"

namespace trickle::pg {

/// The address of the HTTP client that this process is working for. Null in a session.
inline const char *http_client = nullptr;

/// trickle.audit_retention, in seconds, and trickle.max_audit_records.
inline int audit_retention = 90 * SECS_PER_DAY;
inline int max_audit_records = 100'000;

/// Starts a process that prunes the log, if its oldest record is past the retention. It never raises for lack of one.
void prune_audit_log_if_old();

struct AuditRecord {
    /// Invalid if nobody has been identified.
    Oid actor;
    const char *action;
    const char *target;
    const char *outcome;
    Json details;
};

void audit(const AuditRecord &record);

/// Records this call of a SQL function, whose first arguments name its target.
void audit(FunctionCallInfo fcinfo, int target_arguments = 1);

} // namespace trickle::pg
