/* Another extension's library, which calls trickle through its C ABI. */
#include "postgres.h"

#include "fmgr.h"
#include "utils/builtins.h"

#include "trickle.h"

PG_MODULE_MAGIC;

PG_FUNCTION_INFO_V1(client_version_matches);
Datum client_version_matches(PG_FUNCTION_ARGS) {
    TrickleAbiVersion *version =
        (TrickleAbiVersion *)load_external_function("trickle", "trickle_abi_version", true, NULL);
    PG_RETURN_BOOL(version() == TRICKLE_ABI_VERSION);
}

PG_FUNCTION_INFO_V1(client_refresh);
Datum client_refresh(PG_FUNCTION_ARGS) {
    TrickleRefresh *refresh = (TrickleRefresh *)load_external_function("trickle", "trickle_refresh", true, NULL);
    TrickleRefreshResult result;
    refresh(PG_GETARG_OID(0), PG_GETARG_UINT32(1), &result);
    PG_RETURN_TEXT_P(cstring_to_text(psprintf("%lld %d %lld %lld", (long long)result.refresh_id, result.action,
                                              (long long)result.rows_inserted, (long long)result.rows_deleted)));
}
