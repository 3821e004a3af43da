#include "relay/groups/status.hpp"

#include "relay/delivery/delivery.hpp"
#include "relay/groups/checkpoint.hpp"
#include "relay/groups/readers.hpp"
#include "relay/delivery/snapshot.hpp"

#include "pg/fence.hpp"
#include "pg/catalog/guards.hpp"
#include "pg/session/roles.hpp"
#include "relay/groups/quarantine.hpp"
#include "relay/insertions/insertions.hpp"

namespace trickle::relay {

namespace {

Status status_of(const Standing &standing) {
    const Group &group = standing.group;
    if (group.is_sync)
        return readers.status_of(standing);
    // A new timeline comes last, since that alone is mended by going on from the checkpoint.
    for (const char *reason : {standing.mismatch(true), standing.loss_ahead(), standing.mismatch(RecoveryInProgress())})
        if (reason)
            return {"RESEED_REQUIRED", reason};
    if (group.poison_change)
        return {"PAUSED", psprintf("its handler fails on change %s", group.poison_change)};
    if (std::optional<Poison> poison =
            standing.partitions.empty() ? std::nullopt : first_poison_in(group.id, Poison::State::Pausing))
        return {"PAUSED", psprintf("its handler fails on a change in partition " INT64_FORMAT, poison->place.ordinal)};
    if (std::optional<Stop> stop = known_stop(standing)) {
        bool is_undecoded = stop->code == pg::decode_failed;
        bool fails = (is_undecoded ? decode_policy(group.options) : schema_policy(group.options)) == Policy::Fail;
        return {fails ? "FAILED" : "PAUSED",
                psprintf("%s at position " INT64_FORMAT,
                         is_undecoded ? "a change cannot be decoded" : "the schema has changed", stop->position)};
    }
    if (group.is_paused)
        return {"PAUSED", "it was paused"};
    for (Oid root : backfills_of(group))
        if (const Table *table = schema_version_at(group.stream, PG_INT64_MAX).shape.find(root);
            table && table->key.empty() && !group.is_sync)
            return {"ACTIVE", psprintf("its backfill is waiting for table %s to have a key again", table->name)};
    return {"ACTIVE"};
}

struct Queue {
    int64 transactions = 0;
    int64 changes = 0;
    int64 bytes = 0;
    std::optional<TimestampTz> oldest = {};
};

Queue queue_of(const Standing &standing) {
    const Progress &progress = standing.progress;
    int64 position = standing.position();
    while (position < progress.head && gap_after(progress, position) == position + 1)
        position++;
    Queue queue;
    if (std::optional<Envelope> next =
            position < progress.head ? find_envelope(progress.stream, position + 1) : std::nullopt) {
        std::span<const core::Transaction> transactions = next->open();
        queue = {progress.head - position, progress.changes - next->changes_before, progress.bytes - next->bytes_before,
                 transactions[position + 1 - next->first].head.committed_at};
        for (const core::Transaction &passed : transactions.first(position + 1 - next->first)) {
            queue.changes -= passed.changes();
            queue.bytes -= passed.head.bytes;
        }
    }
    if (std::optional<StoredSnapshot> later = find_snapshot(progress.stream, standing.checkpoint.later_snapshot)) {
        queue.changes += later->rows;
        queue.bytes += later->bytes;
    }
    if (std::optional<StoredSnapshot> snapshot = find_snapshot(progress.stream, standing.checkpoint.snapshot))
        queue = {queue.transactions + 1, queue.changes + snapshot->rows, queue.bytes + snapshot->bytes,
                 snapshot->taken_at};
    return queue;
}

/// Its reseed_reason is the reason for its state. Empty if the current role may not see it.
std::optional<feed::Report> observe_group(feed::ConsumerId id) {
    std::optional<Standing> standing = Standing::find(id);
    if (!standing || !pg::exists(standing->group.stream) ||
        !(pg::is_granted_select(standing->group.stream) || pg::has_admin_role(pg::AdminRole::Viewer)))
        return std::nullopt;
    const Group &group = standing->group;
    Status status = status_of(*standing);
    bool goes_on = strcmp(status.state, "ACTIVE") == 0 || strcmp(status.state, "RETRYING") == 0;
    feed::Report report{group.stream, status.state,
                        !goes_on                         ? feed::Demand::None
                        : group.is_sync || group.handler ? feed::Demand::Continuous
                                                         : feed::Demand::OnRequest};
    report.reseed_reason = status.reason;
    // A corrupt envelope is for the group's reader to meet, and must not hide every group's row.
    if (Queue queue; !standing->mismatch(group.is_sync || RecoveryInProgress()) && !standing->loss() &&
                     !pg::attempt([&] { queue = queue_of(*standing); })) {
        report.acknowledged = cursor_of(*standing).passed();
        report.delivered = std::max(*report.acknowledged, standing->hint().delivered);
        report.queued_transactions = queue.transactions;
        report.queued_changes = queue.changes;
        report.queued_bytes = queue.bytes;
        report.oldest = queue.oldest.value_or(DT_NOEND);
    }
    return report;
}

} // namespace

pg::Vector<feed::Report> report_group(const feed::Consumer &consumer) {
    std::optional<feed::Report> report = observe_group(consumer.id);
    if (report && strcmp(report->state, "RESEED_REQUIRED") != 0)
        report->reseed_reason = consumer.reseed_reason;
    return report ? pg::Vector<feed::Report>{*report} : pg::Vector<feed::Report>();
}

TRICKLE_SQL_FUNCTION(trickle_group_status) {
    std::optional<feed::Report> report = observe_group(PG_GETARG_OID(0));
    if (!report)
        PG_RETURN_NULL();
    return pg::result_row(fcinfo,
                          {CStringGetTextDatum(report->state), pg::text_or_null(report->reseed_reason),
                           report->delivered, report->acknowledged, report->queued_transactions, report->queued_changes,
                           report->queued_bytes, report->oldest == DT_NOEND ? std::nullopt : report->oldest});
}

} // namespace trickle::relay
