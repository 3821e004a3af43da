#include "relay/backlog.hpp"

#include "relay/control.hpp"
#include "relay/delivery.hpp"
#include "relay/log.hpp"
#include "relay/readers.hpp"
#include "relay/worker.hpp"
#include "feed/buffer.hpp"
#include "pg/fence.hpp"
#include "feed/cleanup.hpp"
#include "feed/pending.hpp"
#include "feed/reader.hpp"
#include "relay/quarantine.hpp"

namespace trickle::relay {

namespace {

/// Whether a table that it selects has changes that the relay has yet to order, this transaction's included.
bool has_unordered_changes(const Group &group) {
    std::optional<core::Frontier> cursor = feed::find_cursor(group.stream);
    if (!cursor)
        return false;
    core::Frontier now = feed::present_frontier();
    Shape shape = Selection::load(group.id, nullptr).applied_to(era_at(group.stream, PG_INT64_MAX).shape);
    return std::ranges::any_of(shape.leaves(), [&](Oid leaf) {
        std::optional<feed::Subscription> subscription = feed::find_subscription(group.stream, leaf);
        return subscription && feed::measure_backlog(leaf, feed::place_in(*subscription, *cursor), now)
                                       .value_or(feed::Backlog{})
                                       .changes > 0;
    });
}

} // namespace

bool has_changes_between(const Standing &standing, int64 after, int64 before) {
    Oid stream = standing.group.stream;
    const std::optional<core::Frontier> &start = standing.checkpoint.start_frontier;
    int64 position = std::max(after, standing.progress.retained_after) + 1, next_era = 0;
    pg::Vector<Oid> leaves;
    auto is_selected = [&](const core::Transaction &transaction) {
        if (position >= next_era) {
            leaves = standing.selection.applied_to(era_at(stream, position).shape).leaves(true);
            next_era = era_after(stream, position).value_or(Era{PG_INT64_MAX}).position;
        }
        return std::ranges::any_of(transaction.parts, [&](const core::Part &part) {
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
    if (has_undelivered_poison(group.id))
        return true;
    if (worker::has_pool())
        await_relay();
    // First, since the relay may order them meanwhile.
    bool is_relay_behind = has_unordered_changes(group);
    std::optional<Standing> standing = Standing::find(group.id);
    if (!standing || standing->checkpoint.generation == 0 || standing->is_cut_off())
        return false;
    if (is_relay_behind)
        return true;
    // Reading tells which rows and columns it selects too, as far as it can get.
    int64 after = standing->position();
    auto take = [](const Change &) { return false; };
    Delivered delivered;
    if (pg::exists(group.stream) && !pg::peek([&] { delivered = deliver(*standing, {after}, false, Sink::of(take)); }))
        after = delivered.rows > 0 ? delivered.last_position - 1 : delivered.place.passed();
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
