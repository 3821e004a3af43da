#include "relay/streams/columns.hpp"

#include "feed/consumers/subscribe.hpp"
#include "pg/session/locks.hpp"
#include "relay/streams/capture.hpp"
#include "relay/groups/group.hpp"
#include "relay/groups/readers.hpp"
#include "relay/log/worker.hpp"

namespace trickle::relay {

namespace {

/// By name too, since the group's names are looked up again after a schema change.
bool needs_column(const Group &group, const Choice &choice, const Table &table, const Column &column) {
    if (group.is_sync)
        return readers.needs_column(group, table, column);
    if (choice.uses(table, column))
        return true;
    pg::Options named = group.options.object("columns");
    return std::ranges::any_of(named.keys(), [&](const char *name) {
        return std::ranges::count(named.strings(name), std::string_view(column.name)) > 0;
    });
}

/// Calls `visit(subscription, omitted)` with what could be left out of each of the stream's leaves.
template <class Visit>
void each_fit(const Stream &stream, Visit visit) {
    pg::Vector<Group> groups = groups_of(stream.view);
    pg::Vector<Selection> selections;
    for (const Group &group : groups)
        selections.push_back(Selection::load(group.id, nullptr));
    for (Table table : present_shape(stream).tables) {
        for (Column &column : table.columns) {
            bool has_group = false, is_needed = false;
            for (int i = 0; i < groups.size() && !is_needed; i++)
                if (std::optional<Choice> choice = selections[i].choice_for(table.root)) {
                    has_group = true;
                    is_needed = needs_column(groups[i], *choice, table, column);
                }
            // With no group, it is kept whole for one that starts with EARLIEST.
            column.is_published &= is_needed || !has_group;
        }
        for (const Leaf &leaf : table.leaves)
            if (std::optional<feed::Subscription> subscription = feed::find_subscription(stream.view, leaf.table))
                visit(*subscription, unpublished_in(table, leaf));
    }
}

bool omits_any(const Stream &stream) {
    return std::ranges::any_of(feed::subscriptions_of(stream.view),
                               [](const feed::Subscription &each) { return !bms_is_empty(each.omitted); });
}

bool may_omit_any(const Stream &stream) {
    return stream.publication || std::ranges::any_of(groups_of(stream.view), [](const Group &group) {
               return group.is_sync || group.options.has("columns");
           });
}

bool lacks_columns(const Stream &stream) {
    bool lacks = false;
    each_fit(stream, [&](const feed::Subscription &old, const Bitmapset *omitted) {
        lacks |= !bms_is_subset(old.omitted, omitted);
    });
    return lacks;
}

} // namespace

Bitmapset *unpublished_in(const Table &table, const Leaf &leaf) {
    Bitmapset *numbers = nullptr;
    for (int i = 0; i < table.columns.size(); i++)
        if (!table.columns[i].is_published)
            numbers = bms_add_member(numbers, leaf.columns[i]);
    return numbers;
}

void widen_capture(const Stream &stream) {
    if (omits_any(stream))
        each_fit(stream, [](const feed::Subscription &old, const Bitmapset *omitted) {
            feed::omit_columns(old, bms_intersect(old.omitted, omitted));
        });
}

void have_capture_widened(const Stream &stream) {
    if (!omits_any(stream) || !lacks_columns(stream))
        return;
    // The relay would wait for this transaction if that has written to a table, or changed its capture.
    auto is_held = [](const feed::Subscription &each) {
        return CheckRelationOidLockedByMe(each.source, RowExclusiveLock, true) ||
               pg::is_locked(pg::Lock::Feed, each.source, ExclusiveLock);
    };
    if (pg::is_locked(pg::Lock::Order, stream.view, ExclusiveLock) ||
        std::ranges::any_of(feed::subscriptions_of(stream.view), is_held))
        return widen_capture(stream);
    if (!ask_relay(pg::Lock::Widen, stream.view, [&] { return !lacks_columns(stream); }))
        ereport(ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
                errmsg("could not capture more columns for stream \"%s\"", stream.name()),
                errdetail("For 10 seconds a writer of its tables has been open, or the relay has made no progress."),
                errhint("Try again when that transaction has ended."));
}

void fit_capture(const Stream &stream) {
    if (!omits_any(stream) && !may_omit_any(stream))
        return;
    bool omits_too_little = false;
    each_fit(stream, [&](const feed::Subscription &old, const Bitmapset *omitted) {
        feed::omit_columns(old, bms_intersect(old.omitted, omitted));
        omits_too_little |= !bms_is_subset(omitted, old.omitted);
    });
    if (omits_too_little && pg::try_lock(pg::Lock::Retain, stream.view, ExclusiveLock))
        each_fit(stream, feed::omit_columns);
}

void capture_all_columns(const Stream &stream) {
    for (const feed::Subscription &subscription : feed::subscriptions_of(stream.view))
        if (pg::exists(subscription.source))
            feed::omit_columns(subscription, nullptr);
}

} // namespace trickle::relay
