#include "pg/catalog/sequence.hpp"

#include "pg/catalog/catalog.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/roles.hpp"
#include "pg/session/process.hpp"

namespace trickle::pg {

namespace {

/// Zero if it has given none.
int64 last_number(Oid sequence) {
    LOCAL_FCINFO(call, 1);
    InitFunctionCallInfoData(*call, nullptr, 1, InvalidOid, nullptr, nullptr);
    call->args[0] = {ObjectIdGetDatum(sequence), false};
    Datum last = pg_sequence_last_value(call);
    return call->isnull ? 0 : DatumGetInt64(last);
}

} // namespace

int64 next_in_sequence(const char *name, int64 floor) {
    Oid sequence = own_relation(name);
    // First, so that nothing is waited for under the lock that others wait for without limit.
    LockRelationOid(sequence, RowExclusiveLock);
    int64 next = 0;
    run_as(owner_of(sequence), [&] {
        lock_patiently(Lock::Sequence, sequence);
        // Row security does not keep pg_write_all_data from setval(), so the number may be any.
        int64 last = last_number(sequence), ceiling = std::max(floor, PG_INT64_MAX / 2) + PG_INT32_MAX;
        next = (last < floor || last > ceiling ? floor : last) + 1;
        wait_point("sequence_read");
        DirectFunctionCall2(setval_oid, ObjectIdGetDatum(sequence), Int64GetDatum(next));
        unlock(Lock::Sequence, sequence, ExclusiveLock);
    });
    return next;
}

int64 next_token(int64 previous) {
    return std::max(previous + 1, now());
}

} // namespace trickle::pg
