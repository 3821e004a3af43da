#include "relay/groups/backlog.hpp"

#include "relay/control.hpp"
#include "relay/delivery/delivery.hpp"
#include "relay/log/log.hpp"
#include "relay/groups/readers.hpp"
#include "relay/log/worker.hpp"
#include "feed/buffers/buffer.hpp"
#include "pg/fence.hpp"
#include "feed/consumers/cleanup.hpp"
#include "feed/capture/pending.hpp"
#include "feed/buffers/reader.hpp"
#include "relay/groups/quarantine.hpp"
#include "feed/wal/drain.hpp"
#include "relay/insertions/dead_letters.hpp"

namespace trickle::relay {

namespace {

/// Whether a table that it selects has changes that the relay has yet to order, this transaction's included.
bool has_unordered_changes(const Group &group) {
    std::optional<core::Frontier> cursor = feed::find_cursor(group.stream);
    if (!cursor)
        return false;
    core::Frontier now = feed::present_frontier();
    Shape shape = Selection::load(group.id, nullptr).applied_to(schema_version_at(group.stream, PG_INT64_MAX).shape);
    return std::ranges::any_of(shape.leaves(), [&](Oid leaf) {
        std::optional<feed::Subscription> subscription = feed::find_subscription(group.stream, leaf);
        std::optional<feed::Source> source = feed::find_source(leaf);
        if (!subscription || !source)
            return false;
        // Some may be only in the WAL so far. If the decoder is stuck, there is no telling.
        return feed::drain(*source, now) == feed::Drain::Stalled ||
               feed::measure_backlog(leaf, feed::place_in(*subscription, *cursor), now)
                       .value_or(feed::Backlog{})
                       .changes > 0;
    });
}

} // namespace

bool has_changes_between(const Standing &standing, int64 after, int64 before) {
    Oid stream = standing.group.stream;
    const std::optional<core::Frontier> &start = standing.checkpoint.start_frontier;
    int64 position = std::max(after, standing.progress.retained_after) + 1, next_version = 0;
    pg::Vector<Oid> leaves;
    auto is_selected = [&](const core::Transaction &transaction) {
        if (position >= next_version) {
            leaves = standing.selection.applied_to(schema_version_at(stream, position).shape).leaves(true);
            next_version = schema_version_after(stream, position).value_or(SchemaVersion{PG_INT64_MAX}).position;
        }
        return std::ranges::any_of(transaction.places, [&](const core::RunPlace &part) {
            return std::ranges::binary_search(leaves, part.source) &&
                   !(start && start->covers(transaction.head.xid, part.run << feed::run_shift));
        });
    };
    while (position < before) {
        CHECK_FOR_INTERRUPTS();
        std::optional<Envelope> envelope = find_envelope(stream, position);
        if (!envelope) {
            position++;
            continue;
        }
        for (const core::Transaction &transaction : envelope->open().subspan(position - envelope->first)) {
            if (position < before && is_selected(transaction))
                return true;
            position++;
        }
    }
    return false;
}

bool has_backlog(const Group &group) {
    if (group.is_sync && !readers.keeps_every_change(group))
        return false;
    if (group.is_plain() ? has_dead_letters(Standing::of(group)) : has_undelivered_poison(group.id))
        return true;
    if (worker::has_pool())
        await_relay();
    // First, since the relay may order them meanwhile.
    bool is_relay_behind = has_unordered_changes(group);
    std::optional<Standing> standing = Standing::find(group.id);
    if (!standing || standing->checkpoint.store_generation == 0 || standing->is_cut_off())
        return false;
    if (is_relay_behind)
        return true;
    // Reading tells which rows and columns it selects too, as far as it can get.
    int64 after = standing->position();
    Delivered delivered;
    if (pg::exists(group.stream) && !pg::peek([&] { delivered = peek_next(*standing, {after}); }))
        after = delivered.empty_through();
    return has_changes_between(*standing, after, standing->progress.head + 1);
}

void refuse_to_drop_backlogs(Oid stream, const char *hint) {
    for (const Group &group : groups_of(stream))
        if (has_backlog(group))
            ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                    errmsg("cannot drop the stream, since %s \"%s\" has changes to read", group.kind(), group.name),
                    errhint("%s", hint));
}

} // namespace trickle::relay
