#include "pg/session/progress.hpp"

#include "pg/session/shared_memory.hpp"
#include "pg/values/values.hpp"

namespace trickle::pg {

namespace {

Progress private_progress;
/// By the number of the process.
std::span<Progress> shared_progress;

void end_at_transaction(XactEvent, void *) {
    end_progress();
}

void end_at_subtransaction(SubXactEvent event, SubTransactionId, SubTransactionId, void *) {
    if (event == SUBXACT_EVENT_ABORT_SUB && GetCurrentTransactionNestLevel() <= own_progress->level)
        end_progress();
}

} // namespace

Progress *own_progress = &private_progress;

void request_progress_memory() {
    request_shared_area({"trickle progress", [] { return sizeof(Progress) * MaxBackends; },
                         [](void *memory, bool) {
                             shared_progress = {static_cast<Progress *>(memory), static_cast<std::size_t>(MaxBackends)};
                         }});
    RegisterXactCallback(end_at_transaction, nullptr);
    RegisterSubXactCallback(end_at_subtransaction, nullptr);
}

void begin_progress(Progress::Work work, Oid object) {
    if (auto number = MyProc - ProcGlobal->allProcs; number < std::ssize(shared_progress))
        own_progress = &shared_progress[number];
    if (Oid replaced = replaced_by(object); OidIsValid(replaced))
        object = replaced;
    if (own_progress->work != work || own_progress->object != object)
        *own_progress = {
            work, MyProcPid, MyDatabaseId, object, GetCurrentTimestamp(), 0, 0, 0, GetCurrentTransactionNestLevel()};
}

TRICKLE_SQL_FUNCTION(trickle_progress) {
    InitMaterializedSRF(fcinfo, 0);
    for (Progress seen : shared_progress)
        if (seen.work != Progress::Work::None && seen.database == MyDatabaseId)
            return_row(fcinfo, {Int32GetDatum(seen.pid),
                                CStringGetTextDatum(seen.work == Progress::Work::Refresh ? "REFRESH" : "SNAPSHOT"),
                                seen.object, TimestampTzGetDatum(seen.started_at), Int32GetDatum(seen.step),
                                Int32GetDatum(seen.steps), Int64GetDatum(seen.rows)});
    return 0;
}

} // namespace trickle::pg
