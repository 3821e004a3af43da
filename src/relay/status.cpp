// What the views show of a group beyond its rows in the control tables.
#include "relay/delivery.hpp"
#include "relay/hints.hpp"
#include "relay/readers.hpp"
#include "relay/snapshot.hpp"

#include "pg/fence.hpp"
#include "pg/guards.hpp"
#include "pg/duties.hpp"

namespace trickle::relay {

namespace {

Status status_of(const Standing &standing) {
    const Group &group = standing.group;
    if (group.reader)
        return readers.status_of(standing);
    // A new timeline comes last, since that alone is mended by going on from the checkpoint.
    for (const char *reason : {standing.mismatch(true), standing.loss_ahead(), standing.mismatch(RecoveryInProgress())})
        if (reason)
            return {"RESEED_REQUIRED", reason};
    if (group.poison_change)
        return {"PAUSED", psprintf("its handler fails on change %s", group.poison_change)};
    if (std::optional<Stop> stop = known_stop(standing)) {
        bool is_undecoded = stop->code == pg::decode_failed;
        bool fails = (is_undecoded ? decode_policy(group.options) : schema_policy(group.options)) == Policy::Fail;
        return {fails ? "FAILED" : "PAUSED",
                psprintf("%s at position " INT64_FORMAT,
                         is_undecoded ? "a change cannot be decoded" : "the schema has changed", stop->position)};
    }
    if (group.is_paused)
        return {"PAUSED", "it was paused"};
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

} // namespace

TRICKLE_SQL_FUNCTION(trickle_group_status) {
    std::optional<Standing> standing = Standing::find(PG_GETARG_OID(0));
    if (!standing || !pg::exists(standing->group.stream) ||
        !(pg::is_granted_select(standing->group.stream) || pg::has_duty(pg::Duty::Viewer)))
        PG_RETURN_NULL();
    Status status = status_of(*standing);
    Queue queue;
    // A corrupt envelope is for the group's reader to meet, and must not hide every group's row.
    bool is_known = !standing->mismatch(standing->group.reader || RecoveryInProgress()) && !standing->loss() &&
                    !pg::attempt([&] { queue = queue_of(*standing); });
    auto known = [&](int64 number) { return is_known ? pg::NullableValue(Int64GetDatum(number)) : std::nullopt; };
    int64 acknowledged = cursor_of(*standing).passed();
    return pg::result_row(fcinfo,
                          {CStringGetTextDatum(status.state), pg::text_or_null(status.reason),
                           known(std::max(acknowledged, get_hint(standing->group.id).delivered)), known(acknowledged),
                           known(queue.transactions), known(queue.changes), known(queue.bytes), queue.oldest});
}

} // namespace trickle::relay
