// The C ABI of include/trickle.h.
#include "table/refresh/refresh.hpp"

#pragma GCC visibility push(default)
#include "trickle.h"
#pragma GCC visibility pop

using namespace trickle;
using table::Action;

static_assert(TRICKLE_NO_DATA == static_cast<int>(Action::NoData) &&
              TRICKLE_DIFFERENTIAL == static_cast<int>(Action::Differential) &&
              TRICKLE_FULL == static_cast<int>(Action::Full) &&
              TRICKLE_REINITIALIZE == static_cast<int>(Action::Reinitialize));

uint32_t trickle_abi_version(void) {
    return TRICKLE_ABI_VERSION;
}

void trickle_refresh(uint32_t stream_table, uint32_t flags, TrickleRefreshResult *result) {
    if (flags & ~(TRICKLE_REFRESH_FORCE_FULL | TRICKLE_REFRESH_SKIP_UPSTREAM))
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("unknown refresh flags 0x%x", flags),
                errhint("Compare trickle_abi_version() with the header that you built against."));
    pg::report_other_version(ERROR);
    table::Outcome outcome = table::refresh_for_user(stream_table, flags & TRICKLE_REFRESH_FORCE_FULL,
                                                     !(flags & TRICKLE_REFRESH_SKIP_UPSTREAM));
    *result = {outcome.refresh_id, outcome.rows.inserted, outcome.rows.deleted, static_cast<int32_t>(outcome.action)};
}
