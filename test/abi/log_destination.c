/* A log that has no checkpoint of its own, and writes a line of JSON for each record with all that it is told of it. */
#include "postgres.h"

#include "fmgr.h"
#include "trickle_destination.h"

PG_MODULE_MAGIC;

static int32_t open_log(TrickleHost *host, const TrickleSync *sync, void **file) {
    (void)sync;
    *file = fopen(host->option(host, "path"), "a");
    return *file ? TRICKLE_OK : TRICKLE_FAILED;
}

static int32_t append(void *file, const TrickleBatch *batch) {
    for (size_t i = 0; i < batch->record_count && batch->record_size == sizeof(TrickleRecord); i++) {
        const TrickleRecord *record = &batch->records[i];
        (void)fprintf(file, "[%d, %s, %s, " INT64_FORMAT ", " UINT64_FORMAT ", " UINT64_FORMAT "]\n", record->operation,
                      record->old_document.data ? record->old_document.data : "null",
                      record->document.data ? record->document.data : "null", record->committed_at, record->commit_lsn,
                      record->xid);
    }
    return fflush(file) == 0 ? TRICKLE_OK : TRICKLE_FAILED;
}

static void close_log(void *file) {
    (void)fclose(file);
}

const TrickleDestination *trickle_destination(void) {
    static const TrickleOption options[] = {{"path", TRICKLE_OPTION_REQUIRED, NULL}, {0}};
    static const TrickleDestination destination = {.version = TRICKLE_DESTINATION_VERSION,
                                                   .capabilities = TRICKLE_DELETES | TRICKLE_OLD_ROWS,
                                                   .formats = TRICKLE_FORMAT_JSON,
                                                   .options = options,
                                                   .connect = open_log,
                                                   .write = append,
                                                   .disconnect = close_log};
    return &destination;
}
