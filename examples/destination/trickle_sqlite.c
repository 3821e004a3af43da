/* A destination that keeps each row as JSON in a SQLite file, beside the checkpoint. */
#include "postgres.h"

#include "fmgr.h"

#include <sqlite3.h>

#include "trickle_destination.h"

PG_MODULE_MAGIC;

typedef struct Connection {
    TrickleHost *host;
    const TrickleSync *sync;
    sqlite3 *file;
    /* Of the latest statement. */
    sqlite3_stmt *statement;
} Connection;

/* Runs a statement with up to three parameters, as far as its first row. Returns SQLite's code. */
static int run(Connection *self, const char *sql, const char *first, const char *second, const char *third) {
    const char *parameters[] = {first, second, third};
    sqlite3_finalize(self->statement);
    if (sqlite3_prepare_v2(self->file, sql, -1, &self->statement, NULL) != SQLITE_OK)
        return SQLITE_ERROR;
    for (int i = 0; i < 3 && parameters[i]; i++)
        sqlite3_bind_text(self->statement, i + 1, parameters[i], -1, SQLITE_TRANSIENT);
    return sqlite3_step(self->statement);
}

static bool execute(Connection *self, const char *sql) {
    return run(self, sql, NULL, NULL, NULL) == SQLITE_DONE;
}

static int32_t status(Connection *self, bool has_worked) {
    if (!has_worked)
        self->host->fail(self->host, sqlite3_errmsg(self->file));
    return has_worked ? TRICKLE_OK : TRICKLE_FAILED;
}

static TrickleText column(Connection *self, int number) {
    const char *data = (const char *)sqlite3_column_text(self->statement, number);
    return (TrickleText){data, sqlite3_column_bytes(self->statement, number)};
}

static int32_t open_file(TrickleHost *host, const TrickleSync *sync, void **connection) {
    Connection *self = *connection = calloc(1, sizeof(Connection));
    if (self == NULL)
        return TRICKLE_FAILED;
    self->host = host;
    self->sync = sync;
    return status(self,
                  sqlite3_open(host->option(host, "path"), &self->file) == SQLITE_OK &&
                      sqlite3_busy_timeout(self->file, 1000) == SQLITE_OK &&
                      execute(self, "CREATE TABLE IF NOT EXISTS checkpoint (sync PRIMARY KEY, text)") &&
                      execute(self, "CREATE TABLE IF NOT EXISTS row (target, id, document, PRIMARY KEY (target, id))"));
}

static int32_t read_checkpoint(void *connection, char *checkpoint, bool *is_intact) {
    Connection *self = connection;
    int code = run(self, "SELECT text FROM checkpoint WHERE sync = ?", self->sync->name, NULL, NULL);
    strlcpy(checkpoint, code == SQLITE_ROW ? column(self, 0).data : "", TRICKLE_CHECKPOINT_SIZE);
    return status(self, (code == SQLITE_ROW || code == SQLITE_DONE) && sqlite3_reset(self->statement) == SQLITE_OK);
}

static bool apply(Connection *self, const TrickleRecord *record) {
    const char *sql = record->operation == TRICKLE_TRUNCATE ? "DELETE FROM row WHERE target = ?"
                      : record->operation == TRICKLE_DELETE ? "DELETE FROM row WHERE target = ? AND id = ?"
                                                            : "REPLACE INTO row VALUES (?, ?, ?)";
    return (record->flags & TRICKLE_RECORD_SUPERSEDED) || run(self, sql, self->sync->targets[record->target].name,
                                                              record->id.data, record->document.data) == SQLITE_DONE;
}

/* A transaction that is left open ends with the connection, which comes next. */
static int32_t write_batch(void *connection, const TrickleBatch *batch) {
    Connection *self = connection;
    char found[TRICKLE_CHECKPOINT_SIZE];
    if (!execute(self, "BEGIN IMMEDIATE") || read_checkpoint(self, found, NULL) != TRICKLE_OK)
        return status(self, false);
    if (strcmp(found, batch->expected) != 0)
        return execute(self, "ROLLBACK") ? TRICKLE_FENCED : status(self, false);
    for (size_t i = 0; i < batch->record_count; i++)
        if (!apply(self, &batch->records[i]))
            return status(self, false);
    if (batch->next &&
        run(self, "REPLACE INTO checkpoint VALUES (?, ?)", self->sync->name, batch->next, NULL) != SQLITE_DONE)
        return status(self, false);
    return status(self, execute(self, "COMMIT"));
}

static int32_t claim(void *connection, const TrickleClaim *claim) {
    return write_batch(connection, &(TrickleBatch){.expected = claim->expected, .next = claim->next});
}

static int32_t scan(void *connection, uint32_t target) {
    Connection *self = connection;
    int code = run(self, "SELECT id, document FROM row WHERE target = ?", self->sync->targets[target].name, NULL, NULL);
    while (code == SQLITE_ROW &&
           self->host->found(self->host, &(TrickleRecord){.id = column(self, 0), .document = column(self, 1)}))
        code = sqlite3_step(self->statement);
    return status(self, code == SQLITE_DONE);
}

static void close_file(void *connection) {
    Connection *self = connection;
    sqlite3_finalize(self->statement);
    sqlite3_close(self->file);
    free(self);
}

const TrickleDestination *trickle_destination(void) {
    static const TrickleOption options[] = {{"path", TRICKLE_OPTION_REQUIRED | TRICKLE_OPTION_PRIVILEGED}, {NULL}};
    static const TrickleDestination destination = {
        .version = TRICKLE_DESTINATION_VERSION,
        .capabilities = TRICKLE_TRANSACTIONAL_BATCHES | TRICKLE_IDEMPOTENT_UPSERTS | TRICKLE_DELETES |
                        TRICKLE_COLOCATED_CHECKPOINT | TRICKLE_RECONCILIATION,
        .formats = TRICKLE_FORMAT_JSON,
        .options = options,
        .connect = open_file,
        .read_checkpoint = read_checkpoint,
        .claim = claim,
        .write = write_batch,
        .scan = scan,
        .disconnect = close_file};
    return &destination;
}
