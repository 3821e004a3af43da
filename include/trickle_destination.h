/*
 * The C ABI between trickle's syncs and a destination. docs/extending.md shows how to package and check one.
 *
 * A destination is a loadable module that exports trickle_destination(). trickle orders, batches and retries; the
 * destination stores rows, and beside them one short text for each sync, its checkpoint. That text holds the position
 * and the writer's fencing token, so replacing it by compare-and-swap serves as checkpoint store and as lease store.
 * A destination that has nowhere to store it leaves that to trickle; see read_checkpoint().
 *
 * - Call none of the server's functions, and let no exception or longjmp out.
 * - Signals are blocked during a call, so threads that it starts get none. Block in host->wait(), or call that at
 *   least once a second, and give up once it says so.
 * - All text is UTF-8 and ends in a zero byte. A TrickleSync lasts as long as its connection, and any other argument
 *   as long as the call.
 * - After any status but TRICKLE_OK and TRICKLE_REJECTED, the next call is disconnect().
 */
#ifndef TRICKLE_DESTINATION_H
#define TRICKLE_DESTINATION_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * Rises when something is added. A struct grows only at its end, and what exists never changes. trickle gives a module
 * its arrays with the sizes of the module's own version, and reads nothing of it that this version lacks. So a module
 * keeps working with a later trickle, without being built again. An earlier trickle refuses it.
 */
#define TRICKLE_DESTINATION_VERSION 2

/* A batch takes effect whole or not at all. */
#define TRICKLE_TRANSACTIONAL_BATCHES 0x1U
/* It keeps one row for each key, so writing a record again changes nothing. Without this it is a log of records. */
#define TRICKLE_IDEMPOTENT_UPSERTS 0x2U
#define TRICKLE_DELETES 0x4U
/* The checkpoint changes atomically with the rows. */
#define TRICKLE_COLOCATED_CHECKPOINT 0x8U
/* It has scan(). */
#define TRICKLE_RECONCILIATION 0x10U
/* It has swap(), which readers see as one step. */
#define TRICKLE_ALIAS_SWAP 0x20U
/* The batches of a large transaction take effect together, with the last. */
#define TRICKLE_WHOLE_TRANSACTIONS 0x40U
/* Since version 2. Its UPDATE and DELETE records have the old row. */
#define TRICKLE_OLD_ROWS 0x80U
/* Since version 2. It heeds is_left_out, so a rebuild can copy some targets while the others go on. */
#define TRICKLE_PARTIAL_SWAP 0x100U
/* Since version 2. It writes a value by its column's precision and scale, and a key by its columns' names. */
#define TRICKLE_TYPED_VALUES 0x200U
/* Since version 2. It is a log, and yet two syncs of one server cannot share a target. */
#define TRICKLE_EXCLUSIVE_TARGETS 0x400U

/* How a row is given: as a JSON object, or as each column's text. */
#define TRICKLE_FORMAT_JSON 0x1U
#define TRICKLE_FORMAT_COLUMNS 0x2U

/* The size of the longest checkpoint, with its zero byte. It is printable ASCII without quotes or backslashes. */
#define TRICKLE_CHECKPOINT_SIZE 256

/* Put this before the checkpoint of a sync that another has taken a target from. That suspends it. */
#define TRICKLE_DISPLACED "displaced "

enum TrickleStatus {
    TRICKLE_OK,
    /* An outage, overload or a wrong set-up, explained by host->fail(). It is tried again. */
    TRICKLE_FAILED,
    /* The checkpoint is not the one expected. */
    TRICKLE_FENCED,
    /*
     * Some records can never be written, and host->reject() has named them. The checkpoint has not moved, and the
     * earlier batches of the transaction stand.
     */
    TRICKLE_REJECTED,
    /* The same of a whole transaction or a swap, where no record can be blamed. host->fail() explains, and it pauses.
     */
    TRICKLE_REFUSED
};

/* It belongs in the user mapping, and not in the server, whose options everyone can read. */
#define TRICKLE_OPTION_OF_USER 0x1U
/* Its value is taken out of every message. */
#define TRICKLE_OPTION_SECRET 0x2U
/* Only a superuser may set it, as for the name of a file. */
#define TRICKLE_OPTION_PRIVILEGED 0x4U
#define TRICKLE_OPTION_REQUIRED 0x8U

typedef struct TrickleOption {
    const char *name;
    uint32_t flags;
    /* May be NULL. Returns NULL for a sound value, and else a hint that does not quote it. */
    const char *(*check)(const char *value);
} TrickleOption;

/* SQL's null has no data. */
typedef struct TrickleText {
    const char *data;
    size_t size;
} TrickleText;

typedef struct TrickleColumn {
    const char *name;
    /* As PostgreSQL writes it in a table's definition. */
    const char *type;
} TrickleColumn;

/* Where the rows of one table go. */
typedef struct TrickleTarget {
    /* Any text. Unless is_named, it is the table's name, after its schema and a dot if that is not public. */
    const char *name;
    /* The table's name as in SQL, with its schema. */
    const char *source;
    const TrickleColumn *columns;
    size_t column_count;
    /* Indexes of columns. A keyed target with none has at most one row. */
    const int32_t *key;
    size_t key_count;
    bool is_named;
    /* Only a log is given a target that is not. */
    bool is_keyed;
    bool key_may_be_null;
    /*
     * Since version 2, with TRICKLE_PARTIAL_SWAP. It gets no records, and may be missing or have other columns. It
     * stays the sync's, and its live rows stay as they are, also in a swap.
     */
    bool is_left_out;
} TrickleTarget;

typedef struct TrickleSync {
    const char *name;
    /* Each rebuild has a greater one. */
    int64_t generation;
    const TrickleTarget *targets;
    size_t target_count;
    /* The source's postmaster start time in microseconds since 1970, a space, and its database's OID. */
    const char *origin;
    uint32_t format;
    /* How long to wait for an answer. */
    int32_t timeout_ms;
    /* A rebuild: its rows and its checkpoint are kept apart from the live ones until swap(). */
    bool is_staged;
    /* Whether it may connect on the strength of the server's own address, user or files. */
    bool is_trusted;
    /* Since version 2. Its user has asked that whatever is in a target's place be replaced. */
    bool may_replace;
    /* Since version 2. Its user has asked that targets be altered to follow their sources, whoever has made them. */
    bool may_alter;
    /* Since version 2. The name of the source's database. */
    const char *database;
    /* Since version 2. For each target, the generation that made it: an earlier one, if rebuilds have left it out. */
    const int64_t *generations;
    /* Since version 2. Tells it from other syncs of its name. Its rebuilds and copies have the same. May be empty. */
    const char *id;
} TrickleSync;

enum TrickleOperation {
    /* Both put the row in place of any that has its key. */
    TRICKLE_INSERT,
    TRICKLE_UPDATE,
    TRICKLE_DELETE,
    /* Empties the target. A snapshot begins with one for each. */
    TRICKLE_TRUNCATE,
    /* For a log only: it ends a transaction whose last changes were left out. It has no target. */
    TRICKLE_COMMIT
};

/* A later record of the batch undoes it. The others have distinct keys, and follow their target's TRUNCATE. */
#define TRICKLE_RECORD_SUPERSEDED 0x1U
/* A hint: the key was absent before the batch, or the batch truncates its target. */
#define TRICKLE_RECORD_FRESH 0x2U
#define TRICKLE_RECORD_ENDS_TRANSACTION 0x4U
#define TRICKLE_RECORD_OF_SNAPSHOT 0x8U
/* Since version 2, and only with the one before. Its transaction is one piece of the table, among other changes.
 * Or, if it has an xid, it is a row with no key that has come ahead of its piece, because the next record deletes it.
 */
#define TRICKLE_RECORD_OF_BACKFILL 0x10U

typedef struct TrickleRecord {
    /* Within a seed, these three name the record and give its order. */
    int64_t position;
    int64_t ordinal;
    int32_t part;
    int32_t operation; /* a TrickleOperation */
    uint32_t target;
    uint32_t flags;
    TrickleText change_id;
    /* The key as 1 to 400 bytes, and as a JSON object. Both are null for a target that has none. */
    TrickleText id;
    TrickleText key;
    /* The row, in the sync's format. A DELETE has only the key's values; or the whole row if there is no key. */
    TrickleText document;
    const TrickleText *values;

    /* The rest is since version 2. These three are zero in a repair or a replay. */
    /* Microseconds since 1970. For a snapshot's row, when that was taken. */
    int64_t committed_at;
    /* It never goes down within a seed. It and the transaction's id are zero for a snapshot's row. */
    uint64_t commit_lsn;
    uint64_t xid;
    /* With TRICKLE_OLD_ROWS, the row as it was. Null if that is not known whole, is too large, or was left out. */
    TrickleText old_document;
    const TrickleText *old_values;
} TrickleRecord;

typedef struct TrickleBatch {
    const TrickleRecord *records;
    size_t record_count;
    /* Write nothing unless this is the checkpoint. */
    const char *expected;
    /* Store this once the records are as durable as it will be. NULL if more of their transaction follows. */
    const char *next;
    /* Changes with each snapshot. */
    int64_t seed;
    /* Grows with each batch. */
    int64_t version;
    /* It repairs or replays rows, and so is out of order. */
    bool is_repair;
    /* Since version 2. From one record to the next, which is sizeof(TrickleRecord) in the module's version. */
    size_t record_size;
} TrickleBatch;

typedef struct TrickleClaim {
    /* Empty if there was no checkpoint. */
    const char *expected;
    const char *next;
    /* The fencing token in `next`, which is greater than any before. */
    int64_t token;
    /* A snapshot follows, so the targets' rows may go. */
    bool starts_afresh;
    /* Since version 2. Without it, the claim is TRICKLE_FENCED if another sync has one of the targets by now. */
    bool may_displace;
} TrickleClaim;

/* What is in the place of a target's live rows. It is all zeros to begin with. */
typedef struct TrickleOccupancy {
    /* It holds something that a TRUNCATE or a swap would take from its readers. */
    bool has_rows;
    /* A sync of this name has claimed it, and it has not been replaced or taken since. */
    bool is_own;
    /* The name and the checkpoint of another sync that has it, or has a part of it. */
    char other_sync[TRICKLE_CHECKPOINT_SIZE];
    char other_checkpoint[TRICKLE_CHECKPOINT_SIZE];
} TrickleOccupancy;

#define TRICKLE_READABLE 0x1
#define TRICKLE_WRITABLE 0x2
#define TRICKLE_GIVE_UP (-1)

typedef struct TrickleHost TrickleHost;
struct TrickleHost {
    /* Of the server or the user mapping. NULL if it is not set. */
    const char *(*option)(TrickleHost *host, const char *name);
    /* Returns the events that came, 0 after that time, or TRICKLE_GIVE_UP. With no events it needs no socket. */
    int32_t (*wait)(TrickleHost *host, int32_t socket, int32_t events, int32_t milliseconds);
    /* Call it in write() once the batch is on its way, and trickle prepares the next. */
    void (*meanwhile)(TrickleHost *host);
    void (*fail)(TrickleHost *host, const char *message);
    /* It goes to the server's log. One that comes from write() shows in trickle.health() too. */
    void (*warn)(TrickleHost *host, const char *message);
    void (*reject)(TrickleHost *host, size_t record, const char *message);
    /* For scan() and its like. Reads id, and document or values; with values, id may be null. Returns false to give up.
     */
    bool (*found)(TrickleHost *host, const TrickleRecord *row);

    /* The rest is since version 2. Its results last until the call into the module ends. */
    /* The labels that the column's enum, or array of one, has at the source now, in order. NULL ends them. */
    const char *const *(*labels)(TrickleHost *host, uint32_t target, size_t column);
    /* For claim(). What the column was called before the latest change of the mapping, or NULL if it was the same. */
    const char *(*previous_name)(TrickleHost *host, uint32_t target, size_t column);
    /* Call it before write() fails, and the next try is no sooner, unless a command intervenes. */
    void (*put_off)(TrickleHost *host, int32_t milliseconds);
    /* For read_checkpoint(). Call it for every target that has gone, or for none. Only those are copied again. */
    void (*lose)(TrickleHost *host, uint32_t target);
    /* Like reject(), where a foreign key to that target is the cause. If it is being backfilled, a rebuild follows. */
    void (*reject_reference)(TrickleHost *host, size_t record, uint32_t target, const char *message);
};

/* The functions return a TrickleStatus. */
typedef struct TrickleDestination {
    uint32_t version;
    uint32_t capabilities;
    /* Of the two, JSON is the default. */
    uint32_t formats;
    /* Ends with one that has no name. */
    const TrickleOption *options;

    /* It changes nothing. read_checkpoint() is called next. */
    int32_t (*connect)(TrickleHost *host, const TrickleSync *sync, void **connection);
    /*
     * Gives an empty text if there is none. Clears *is_intact if a target has gone from under it.
     *
     * Since version 2 it may be NULL, and then so may claim(), and swap() must be. trickle then keeps the checkpoint in
     * its own database, and compares it, so the module can ignore `expected` and `next`. A batch may come again after a
     * crash, and nothing at the destination shuts out a copy of the database.
     */
    int32_t (*read_checkpoint)(void *connection, char checkpoint[TRICKLE_CHECKPOINT_SIZE], bool *is_intact);
    /*
     * Replaces the checkpoint, and so shuts out earlier writers. Creates the targets that are missing. Even without a
     * snapshot to follow, there may be more targets and columns than at the claim before.
     */
    int32_t (*claim)(void *connection, const TrickleClaim *claim);
    int32_t (*write)(void *connection, const TrickleBatch *batch);
    /* May be NULL. Passes each row to host->found(), in any order, and at least once. */
    int32_t (*scan)(void *connection, uint32_t target);
    /*
     * May be NULL, and needs scan(). If `expected` is the staged checkpoint, makes it and the staged rows the live
     * ones. If that is cut short, it is either called again or, where the live checkpoint has changed, claim() is.
     */
    int32_t (*swap)(void *connection, const char *expected);
    /* It does not wait, and undoes a transaction that is under way if it can. */
    void (*disconnect)(void *connection);
    /*
     * Since version 2, and may be NULL. It changes nothing, and is called on a connection that is not staged, before a
     * claim or a swap that could cost someone else's rows. The target may be missing. Without it, trickle looks for a
     * row with scan(); and without that too, a first sync needs "on_existing": "replace".
     */
    int32_t (*inspect)(void *connection, uint32_t target, TrickleOccupancy *occupancy);
    /*
     * Since version 2. Both may be NULL, and need scan(). With them a scheduled reconciling takes a table in pieces.
     *
     * look_up() passes to host->found() the rows that have these keys, which are given as DELETE records.
     */
    int32_t (*look_up)(void *connection, uint32_t target, const TrickleRecord *keys, size_t key_count);
    /*
     * Passes some thousands of keys to host->found(), as ids or among values, and replaces `cursor` by a text that
     * says where to go on, perhaps on another connection. That is empty before the first call and after the last. A
     * key has to come at least once unless its row is written meanwhile.
     */
    int32_t (*list_keys)(void *connection, uint32_t target, char cursor[TRICKLE_CHECKPOINT_SIZE]);
} TrickleDestination;

typedef const TrickleDestination *TrickleGetDestination(void);
__attribute__((visibility("default"))) TrickleGetDestination trickle_destination;

#ifdef __cplusplus
}
#endif

#endif
