// Putting a failed refresh on record. Its own transaction is rolled back, so that takes another.
#pragma once

#include "table/refresh/refresh.hpp"
#include "worker/task.hpp"

namespace trickle::table {

struct Failure {
    Oid table;
    /// The table that the error is about: the same, or one that it is built on.
    Oid culprit;
    Initiator initiator;
    TimestampTz started_at;
    /// As `describe_failure()` gives it.
    const char *message;
};

/// Its message and its SQLSTATE, which is the only part that roles other than the owner are shown.
const char *describe_failure(const ErrorData &error);

/// Enters it in the history and the state of both tables, each in a transaction of its own. A table that has been
/// refreshed since, or for which `is_wanted` is false, is left alone.
void record_failure(const Failure &failure, bool (*is_wanted)(Oid table));

/// Whether a failure now would be about what is committed, and not about this transaction's own changes.
bool sees_only_commits();

/// Like refresh(), but a worker puts a failure on record once the caller has rolled back.
Outcome refresh_on_record(Request &request);

/// The job of that worker. Its number is the table.
extern const worker::Kind recording_failure;

} // namespace trickle::table
