#include "relay/streams/capture.hpp"

#include "feed/consumers/subscribe.hpp"
#include "relay/control.hpp"
#include "relay/log/log.hpp"
#include "table/definition/definition.hpp"
#include "relay/log/epochs.hpp"
#include "feed/capture/pending.hpp"
#include "relay/log/order.hpp"
#include "table/rollups/partitioning.hpp"

namespace trickle::relay {

namespace {

template <class IsWanted>
pg::Vector<Oid> subscribe_to(Oid stream, const Shape &shape, IsWanted is_wanted) {
    pg::Vector<feed::Interest> interests;
    for (const Table &table : shape.tables) {
        std::optional<feed::Method> method;
        for (const Leaf &leaf : table.leaves) {
            if (!is_wanted(leaf.table))
                continue;
            require_capturable(leaf.table);
            require_may_capture(stream, table.root);
            if (!method)
                method = table::records_own_changes(table.root) ? feed::Method::Refresh
                                                                : feed::method_for_new(Shape{{table}}.leaves().span());
            interests.push_back(
                {leaf.table, nullptr, *method, leaf.table == table.root ? InvalidOid : table.root, true});
        }
    }
    std::ranges::sort(interests, {}, &feed::Interest::source);
    pg::Vector<Oid> subscribed;
    for (const feed::Interest &interest : interests)
        subscribed.push_back(interest.source);
    if (!interests.empty()) {
        // Each subscription records the transaction that made it, so that the relay can tell when it has seen it.
        GetTopFullTransactionId();
        feed::subscribe(stream, interests.span());
    }
    return subscribed;
}

} // namespace

Shape present_shape(const Stream &stream, Snapshot snapshot) {
    Shape shape = read_shape(roots_of(stream).span(), snapshot);
    for (const Table &table : shape.tables)
        require_readable(stream.view, table.root);
    return shape;
}

Shape present_shape(const Stream &stream) {
    Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
    Shape shape = present_shape(stream, snapshot);
    UnregisterSnapshot(snapshot);
    return shape;
}

pg::Vector<Oid> subscribe_to_new(Oid stream, const Shape &shape) {
    pg::Vector<feed::Subscription> old = feed::subscriptions_of(stream);
    return subscribe_to(stream, shape, [&](Oid leaf) {
        return !std::ranges::binary_search(old, leaf, {}, &feed::Subscription::source);
    });
}

void begin_history(const Stream &stream, const char *reason) {
    for (const Root &root : roots_of(stream))
        LockRelationOid(root.table, AccessShareLock);
    Shape shape = present_shape(stream);
    subscribe_to(stream.view, shape, [](Oid) { return true; });
    core::Frontier start = feed::present_frontier();
    if (get_progress(stream.view).is_broken())
        order_remains(stream, start, shape);
    feed::store_cursor(stream.view, start);
    feed::store_cursor(stream.window_consumer, start);

    Progress progress = get_progress(stream.view);
    // The gap. What precedes it stays for the groups that have yet to read that.
    progress.retained_after += progress.head == 0;
    progress.window_after = progress.restarted_at = ++progress.head;
    progress.retained_since = reason ? GetCurrentTimestamp() : progress.retained_since;
    begin_epoch(progress);
    progress.restart_reason = reason;
    progress.error = nullptr;
    progress.is_denied = false;
    store_progress(progress);
    store_schema_version(stream.view, {progress.head, progress.head, shape});
}

} // namespace trickle::relay
