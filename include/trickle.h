/*
 * trickle's C ABI, for other extensions in the same backend.
 *
 * Look a function up by name, so that your library loads whether or not trickle is installed:
 *
 *     TrickleRefresh *refresh = (TrickleRefresh *) load_external_function("trickle", "trickle_refresh", true, NULL);
 *
 * Call inside a transaction. Failures are server errors, as in SQL; no C++ exception ever crosses this boundary.
 */
#ifndef TRICKLE_H
#define TRICKLE_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Rises when something is added. What exists never changes. */
#define TRICKLE_ABI_VERSION 1

#define TRICKLE_REFRESH_FORCE_FULL 0x1U
#define TRICKLE_REFRESH_SKIP_UPSTREAM 0x2U

enum TrickleAction { TRICKLE_NO_DATA, TRICKLE_DIFFERENTIAL, TRICKLE_FULL, TRICKLE_REINITIALIZE };

typedef struct TrickleRefreshResult {
    int64_t refresh_id;
    int64_t rows_inserted;
    int64_t rows_deleted;
    int32_t action; /* a TrickleAction */
} TrickleRefreshResult;

typedef uint32_t TrickleAbiVersion(void);
TrickleAbiVersion trickle_abi_version;

/* trickle.refresh_stream_table() for the table with this OID. */
typedef void TrickleRefresh(uint32_t stream_table, uint32_t flags, TrickleRefreshResult *result);
TrickleRefresh trickle_refresh;

#ifdef __cplusplus
}
#endif

#endif
