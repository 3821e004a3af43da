#include "table/refresh/failures.hpp"

#include "pg/ddl/version.hpp"
#include "pg/fence.hpp"
#include "pg/values/packing.hpp"
#include "pg/values/json.hpp"

namespace trickle::table {

namespace {

void enter_failure(Oid table, const char *message, const Failure &failure, bool (*is_wanted)(Oid table)) {
    pg::try_transaction([&] {
        lock_table(table);
        if (!is_wanted(table))
            return;
        State state = get_state(table);
        if (failure.initiator == Initiator::Manual && state.last_refresh_at > failure.started_at)
            return;
        if (!pg::is_same_text(state.last_error, message))
            ereport(LOG, errmsg("could not refresh stream table %s: %s", pg::qualified_name(table), message));
        Outcome outcome = {.started_at = failure.started_at};
        record_outcome(state, outcome, failure.initiator, message);
    });
}

/// False for a conflict, a cancellation, or a call that was wrong.
bool is_fault_of_table(const ErrorData &error) {
    int code = error.sqlerrcode, category = ERRCODE_TO_CATEGORY(code);
    return !pg::is_busy(&error) && category != ERRCODE_TRANSACTION_ROLLBACK &&
           category != ERRCODE_OPERATOR_INTERVENTION && code != pg::wrong_orchestration && code != pg::inputs_disagree;
}

worker::Round record_posted_failure(const worker::Run &run) {
    pg::Unpacker in(run.request);
    Failure failure = {run.number, static_cast<Oid>(in.number()), Initiator::Manual, in.number(), in.string()};
    record_failure(failure,
                   [](Oid table) { return pg::hold_extension() && find_definition(table) && pg::exists(table); });
    return {};
}

} // namespace

const worker::Kind recording_failure = {.name = "failure", .run = record_posted_failure, .lock_timeout = "5s"};

const char *describe_failure(const ErrorData &error) {
    return psprintf("%s (SQLSTATE %s)", error.message, unpack_sql_state(error.sqlerrcode));
}

void record_failure(const Failure &failure, bool (*is_wanted)(Oid table)) {
    const char *message = failure.message;
    if (OidIsValid(failure.culprit) && failure.culprit != failure.table) {
        enter_failure(failure.culprit, message, failure, is_wanted);
        // The upstream table's error may quote data that this table's owner cannot read. problems.sql knows this text.
        message = "a stream table that this one reads could not be refreshed";
    }
    enter_failure(failure.table, message, failure, is_wanted);
}

bool sees_only_commits() {
    return !TransactionIdIsValid(GetTopTransactionIdIfAny());
}

Outcome refresh_on_record(Request &request) {
    MemoryContext context = CurrentMemoryContext;
    TimestampTz started_at = GetCurrentTimestamp();
    Outcome outcome;
    PG_TRY();
    { outcome = refresh(request); }
    PG_CATCH();
    {
        MemoryContextSwitchTo(context);
        if (ErrorData *error = CopyErrorData(); is_fault_of_table(*error)) {
            pg::Packer job;
            job << int64{request.working_on} << started_at << describe_failure(*error);
            worker::Task(recording_failure, request.table).post(job.bytes());
        }
        PG_RE_THROW();
    }
    PG_END_TRY();
    return outcome;
}

} // namespace trickle::table
