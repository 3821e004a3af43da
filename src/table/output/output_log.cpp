#include "table/output/output_log.hpp"

#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "table/output/consumer.hpp"
#include "table/output/contract.hpp"
#include "table/output/output_rows.hpp"

namespace trickle::table {

namespace {

const pg::Catalog<OutputLog> logs("output_log", [](OutputLog &row, pg::Columns &column) {
    column("stream_table", row.table);
    column("delta_relation", row.delta_relation);
    Bitmapset *identity = pg::set_of(row.identity_columns);
    column("identity_columns", identity);
    row.identity_columns = pg::members(identity);
    column("head", row.head.token);
    column("total_rows", row.head.rows);
    column("total_bytes", row.head.bytes);
    column("advisory_bytes", row.advisory_bytes);
    column("hard_bytes", row.hard_bytes);
});

const pg::Catalog<OutputBatch> batches("output_batch", [](OutputBatch &row, pg::Columns &column) {
    column("stream_table", row.table);
    column("token", row.end.token);
    column("total_rows", row.end.rows);
    column("total_bytes", row.end.bytes);
    column("refresh_id", row.refresh_id);
    column("graph_refresh_id", row.graph_refresh_id);
    column("is_exact", row.is_exact);
    column("rows_inserted", row.rows.inserted);
    column("rows_deleted", row.rows.deleted);
    column("chunks", row.chunks);
    column("source_boundary_digest", row.boundary_digest, BYTEAOID);
    column("created_at", row.created_at, TIMESTAMPTZOID);
});

/// About what a batch's own row takes, so that empty ones count towards the limits too.
constexpr int64 batch_overhead = 160;

/// The slowest of the consumers that keep their place. Empty if there is none.
std::optional<LogPosition> slowest_position(Oid table) {
    std::optional<LogPosition> slowest;
    int64 generation = recorded_generation(table);
    for (const Consumer &consumer : consumers_of(table))
        // One that is bound to an earlier contract, or to another instance, will never read again.
        if (consumer.keeps_place() && consumer.contract_generation == generation &&
            (!slowest || consumer.cursor.token < slowest->token))
            slowest = consumer.cursor;
    return slowest;
}

void require_room(const OutputLog &log, int64 retained_bytes) {
    if (retained_bytes > log.hard_bytes)
        ereport(ERROR, errcode(pg::log_full),
                errmsg("the output deltas of stream table \"%s\" would exceed their limit", get_rel_name(log.table)),
                errdetail("Its consumers would hold back " INT64_FORMAT " bytes, and may hold " INT64_FORMAT ".",
                          retained_bytes, log.hard_bytes),
                errhint("Acknowledge batches, raise the limit, or set the slowest consumer to RESNAPSHOT_REQUIRED "
                        "and commit that."));
}

} // namespace

OutputLog get_log(Oid table, Snapshot snapshot) {
    return logs.find({table}, snapshot).value_or(OutputLog{table});
}

void store_log(const OutputLog &log) {
    logs.put(log);
}

std::optional<OutputBatch> find_batch(Oid table, int64 token, Snapshot snapshot) {
    return batches.find({table, token}, snapshot);
}

std::optional<WantedBatch> next_wanted_batch(const Definition &definition) {
    std::optional<LogPosition> slowest = definition.is_external ? slowest_position(definition.table) : std::nullopt;
    if (!slowest)
        return std::nullopt;
    OutputLog log = get_log(definition.table);
    require_room(log, log.head.bytes - slowest->bytes + batch_overhead);
    return WantedBatch{log.head.token + 1, log.hard_bytes - (log.head.bytes - slowest->bytes)};
}

void append_batch(const Definition &definition, Finished &refresh) {
    Oid table = definition.table;
    OutputLog log = definition.is_external ? get_log(table) : OutputLog{table};
    if (!OidIsValid(log.delta_relation))
        return;
    if (refresh.graph == nullptr)
        elog(ERROR, "stream table \"%s\" has consumers, and was refreshed outside a graph", get_rel_name(table));
    const Outcome &outcome = refresh.outcome;
    std::optional<Payload> payload = outcome.action == Action::NoData ? Payload{} : refresh.payload;
    if (payload && (payload->rows.inserted != outcome.rows.inserted || payload->rows.deleted != outcome.rows.deleted))
        elog(ERROR, "the output delta of stream table \"%s\" is not what was applied", get_rel_name(table));

    Payload written = payload.value_or(Payload{});
    log.head = {log.head.token + 1, log.head.rows + written.rows.inserted + written.rows.deleted,
                log.head.bytes + written.bytes + batch_overhead};
    int64 retained_bytes = log.head.bytes - slowest_position(table).value_or(log.head).bytes;
    require_room(log, retained_bytes);
    if (retained_bytes > log.advisory_bytes)
        ereport(WARNING, errcode(pg::log_filling),
                errmsg("the consumers of stream table \"%s\" hold back " INT64_FORMAT " bytes of output deltas",
                       get_rel_name(table), retained_bytes),
                errhint("trickle.output_delta_consumer_status() shows which are behind."));
    batches.insert({table, log.head, outcome.refresh_id, refresh.graph->id, payload.has_value(), written.rows,
                    written.chunks, refresh.graph->boundary_digest, GetCurrentTimestamp()});
    store_log(log);
    refresh.batch_token = log.head.token;
    trim_log(table);
}

/// Another transaction's acknowledgement counts only once it has committed. One that is resnapshotting holds the
/// refresh lock, so it will start from the head that is read here, or from a later one.
void trim_log(Oid table) {
    LogPosition head = get_log(table).head;
    int64 token = std::min(head.token, slowest_position(table).value_or(head).token);
    if (!find_batch(table, token) || !pg::try_lock(pg::Lock::Log, table, ExclusiveLock))
        return;
    for (; find_batch(table, token); token--) {
        CHECK_FOR_INTERRUPTS();
        remove_chunks({table, token});
        batches.remove({table, token});
    }
}

void close_log(Oid table) {
    OutputLog log = get_log(table);
    if (!OidIsValid(log.delta_relation))
        return;
    pg::lock(pg::Lock::Log, table, ExclusiveLock);
    remove_chunks({table});
    batches.remove({table});
    pg::drop_relation(std::exchange(log.delta_relation, InvalidOid));
    store_log(log);
}

void forget_log(Oid table) {
    close_log(table);
    logs.remove({table});
}

} // namespace trickle::table
