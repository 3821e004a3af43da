#include "relay/groups/group.hpp"

#include "feed/consumers/consumer.hpp"
#include "pg/session/locks.hpp"
#include "relay/control.hpp"
#include "relay/groups/readers.hpp"
#include "relay/insertions/insertions.hpp"

extern "C" {
#include "utils/formatting.h"
}

namespace trickle::relay {

namespace {

struct OwnWrite {
    feed::ConsumerId group;
    core::Xid xid;
};

const ControlTable<Group> groups("consumer_group", [](Group &row, pg::Columns &column) {
    column("id", row.id);
    column("start", row.start, start_names);
    column("options", row.options);
    column("handler", row.handler);
    column("search_path", row.search_path);
    column("is_paused", row.is_paused);
    column("poison_change", row.poison_change);
    column.null_if_empty("poison_position", row.poison_position);
    column("error", row.error);
    column("function_owners", row.function_owners);
    column("reader_options", row.reader_options);
    column("error_code", row.error_code);
});

const ControlTable<Hold> holds("hold", [](Hold &row, pg::Columns &column) {
    column("group_id", row.group);
    column("skipped_through", row.skipped_through);
    column("is_cut_off", row.is_cut_off);
    column.packed("partition_skips", row.partition_skips);
    column("backfilled_through", row.backfilled_through);
    column("last_piece", row.last_piece);
});

const ControlTable<OwnWrite> written("own_write", [](OwnWrite &row, pg::Columns &column) {
    column("group_id", row.group);
    column("xid", row.xid, XID8OID);
});

/// Empty if either row is missing.
std::optional<Group> joined(std::optional<Group> group, const std::optional<feed::Consumer> &consumer) {
    if (!group || !consumer)
        return std::nullopt;
    group->stream = consumer->leader;
    group->name = consumer->name;
    group->owner = consumer->owner;
    group->reseed_count = consumer->reseed_count;
    group->reseed_reason = consumer->reseed_reason;
    group->is_sync = consumer->kind == feed::ConsumerKind::Sync;
    return group;
}

} // namespace

feed::Consumer Group::consumer() const {
    using Kind = feed::ConsumerKind;
    return {id,           is_sync ? Kind::Sync : handler ? Kind::Transformation : Kind::Group,
            stream,       name,
            owner,        reseed_count,
            reseed_reason};
}

const char *Group::kind() const {
    return is_sync ? "sync" : handler ? "transformation" : "group";
}

const char *Group::description() const {
    return consumer().description();
}

std::optional<Group> find_group(feed::ConsumerId id, Snapshot snapshot) {
    return joined(groups.find({id}, snapshot), feed::find_consumer(id, snapshot));
}

std::optional<Group> find_group(Oid stream, const char *name) {
    std::optional<feed::Consumer> consumer = feed::find_consumer(stream, name);
    return consumer ? joined(groups.find({consumer->id}), consumer) : std::nullopt;
}

std::optional<Group> find_named(const char *name) {
    for (const Group &group : all_groups())
        if ((group.handler || group.is_sync) && strcmp(group.name, name) == 0)
            return group;
    return std::nullopt;
}

pg::Vector<Group> groups_of(Oid stream, Snapshot snapshot) {
    pg::Vector<Group> all;
    for (const feed::Consumer &consumer : feed::consumers_led_by(stream, snapshot))
        if (std::optional<Group> group = joined(groups.find({consumer.id}, snapshot), consumer))
            all.push_back(*group);
    return all;
}

pg::Vector<Group> all_groups() {
    pg::Vector<Group> all;
    for (const Group &row : groups.select({}))
        if (std::optional<Group> group = joined(row, feed::find_consumer(row.id)))
            all.push_back(*group);
    return all;
}

void add_group(Group &group) {
    group.id = InvalidOid;
    group.id = feed::add_consumer(group.consumer());
    pg::lock(pg::Lock::Group, group.id, ExclusiveLock);
    store_group(group);
}

void store_group(const Group &group) {
    pg::check_invariant("a group is written under its Group lock",
                        [&] { return pg::is_locked(pg::Lock::Group, group.id, ExclusiveLock); });
    feed::store_consumer(group.consumer());
    groups.put(group);
}

void remove_group(const Group &group) {
    feed::ConsumerId id = group.id;
    pg::lock(pg::Lock::Group, id, ExclusiveLock);
    pg::lock(pg::Lock::Cursor, id, ExclusiveLock);
    for (const char *table : {"consumer_group", "selection", "checkpoint", "lease", "partition", "hold", "own_write",
                              "quarantine", "quarantine_row"})
        pg::CatalogTable::named(table).remove({id});
    remove_insertions(group);
    readers.forget(id);
    feed::remove_consumer(id);
}

Group lock_group(const Group &group, LOCKMODE mode) {
    pg::lock(pg::Lock::Group, group.id, mode);
    std::optional<Group> now = find_group(group.id);
    if (!now || now->stream != group.stream || strcmp(now->name, group.name) != 0)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT), errmsg("group \"%s\" has been dropped", group.name),
                errhint("Create it again."));
    return now.value_or(group);
}

Hold get_hold(feed::ConsumerId group, Snapshot snapshot) {
    return holds.find({group}, snapshot).value_or(Hold{});
}

void store_hold(feed::ConsumerId group, Hold hold) {
    hold.group = group;
    holds.put(hold);
}

bool is_own_write(feed::ConsumerId group, core::Xid xid) {
    return written.has({group, xid});
}

void note_own_writes(const Group &group) {
    core::Xid xid = U64FromFullTransactionId(GetTopFullTransactionId());
    // TRUNCATE takes a stronger lock than other writes.
    auto is_written = [](Oid table) { return CheckRelationOidLockedByMe(table, RowExclusiveLock, true); };
    if (std::ranges::any_of(feed::subscriptions_of(group.stream), is_written, &feed::Subscription::source))
        written.put({group.id, xid});
}

void forget_own_writes(feed::ConsumerId group, const core::Frontier &passed) {
    for (std::optional<OwnWrite> row; (row = written.at_least({group, row ? row->xid : 0})) && passed.sees(row->xid);)
        written.remove({group, row->xid});
}

} // namespace trickle::relay
