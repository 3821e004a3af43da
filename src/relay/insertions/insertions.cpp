#include "relay/insertions/insertions.hpp"

#include "pg/session/locks.hpp"
#include "relay/control.hpp"
#include "relay/delivery/snapshot.hpp"
#include "relay/groups/policy.hpp"
#include "relay/insertions/backfill.hpp"
#include "relay/insertions/dead_letters.hpp"
#include "relay/log/worker.hpp"

namespace trickle::relay {

namespace {

const ControlTable<Insertion> insertions("insertion", [](Insertion &row, pg::Columns &column) {
    column("stream", row.stream);
    column("group_id", row.group);
    column("id", row.id);
    column("relation", row.table);
    column("leaf", row.leaf);
    column("key_index", row.index);
    column("last_key", row.last_key);
    column("snapshot_id", row.snapshot);
    column("copied_rows", row.copied_rows);
    column("awaited_position", row.awaited_position);
});

void remove(const Insertion &insertion) {
    insertions.remove({insertion.stream, insertion.group, insertion.id});
}

/// A table's leaves are taken in order of OID.
Oid first_leaf_from(const Table &table, Oid leaf) {
    pg::Vector<Oid> leaves = Shape{{table}}.leaves();
    const Oid *found = std::ranges::lower_bound(leaves, leaf);
    return found == leaves.end() ? InvalidOid : *found;
}

/// Returns whether it is complete.
bool backfill(Insertion &insertion, const Standing &standing, const Shape &shape, Snapshot snapshot, LogWriter &log) {
    const Table *table = shape.find(insertion.table);
    Oid leaf =
        table && standing.selection.choice_for(table->root) ? first_leaf_from(*table, insertion.leaf) : InvalidOid;
    if (!OidIsValid(leaf))
        return true;
    if (insertion.snapshot != 0)
        return copy_stored_pieces(insertion, standing, *table, log);
    if (!CheckRelationOidLockedByMe(leaf, AccessShareLock, true))
        return false;
    if (std::exchange(insertion.leaf, leaf) != leaf)
        insertion.index = InvalidOid;
    if (copy_pieces(insertion, standing, *table, snapshot, log))
        insertion.leaf++;
    return !OidIsValid(first_leaf_from(*table, insertion.leaf));
}

} // namespace

void cancel_insertion(const Group &group, Oid table) {
    for (const Insertion &old : insertions.select({group.stream, group.id}))
        if (old.table == table)
            remove(old);
}

void ask_for_insertion(const Group &group, Oid table, int64 snapshot) {
    int64 latest = insertions.at_most({group.stream, group.id, PG_INT64_MAX}).value_or(Insertion{}).id;
    cancel_insertion(group, table);
    insertions.insert(
        {.stream = group.stream, .group = group.id, .id = latest + 1, .table = table, .snapshot = snapshot});
    summon_relay_at_commit();
}

void ask_for_backfills(const Standing &standing) {
    const Group &group = standing.group;
    if (group.is_sync || group.start != Start::Snapshot || standing.checkpoint.store_generation == 0)
        return;
    Hold hold = get_hold(group.id, nullptr);
    int64 before = hold.backfilled_through;
    for (std::optional<SchemaVersion> version; (version = schema_version_after(group.stream, hold.backfilled_through));
         hold.backfilled_through = version->position)
        for (const News &news : news_at(standing, version->position))
            if (OidIsValid(news.backfilled))
                ask_for_insertion(group, news.backfilled);
    if (hold.backfilled_through != before)
        store_hold(group.id, hold);
}

void look_for_backfills_again(const Standing &standing) {
    pg::lock(pg::Lock::Cursor, standing.group.id, ExclusiveLock);
    Hold hold = get_hold(standing.group.id, nullptr);
    hold.backfilled_through = std::min(hold.backfilled_through, standing.position());
    store_hold(standing.group.id, hold);
}

pg::Vector<Oid> backfills_of(const Group &group) {
    pg::Vector<Oid> tables;
    for (const Insertion &insertion : insertions.select({group.stream, group.id}))
        if (OidIsValid(insertion.table))
            tables.push_back(insertion.table);
    return tables;
}

void remove_insertions(const Group &group) {
    insertions.remove({group.stream, group.id});
    remove_snapshots_if(group.stream, [&](const StoredSnapshot &stored) { return stored.group == group.id; });
}

bool is_backfilling_from(const Group &group, int64 snapshot) {
    return std::ranges::count(insertions.select({group.stream, group.id}), snapshot, &Insertion::snapshot) > 0;
}

bool has_insertions(Oid stream, std::optional<feed::ConsumerId> group) {
    return group ? insertions.has({stream, *group}) : insertions.has({stream});
}

Inserter::Inserter(const Stream &stream) : stream_(stream.view) {
    feed::ConsumerId backfilled = InvalidOid;
    for (const Insertion &listed : insertions.select({stream_})) {
        // A group's tables come one after another.
        if (OidIsValid(listed.table) && std::exchange(backfilled, listed.group) == listed.group)
            continue;
        std::optional<Insertion> insertion = pg::try_lock(pg::Lock::Cursor, listed.group, ExclusiveLock)
                                                 ? insertions.find({stream_, listed.group, listed.id})
                                                 : std::nullopt;
        std::optional<Standing> standing = insertion ? Standing::find(listed.group) : std::nullopt;
        if (!insertion || !standing ||
            std::max(standing->position(), standing->hint().reached) < insertion->awaited_position)
            continue;
        // Neither TRUNCATE nor a rewrite leaves an older snapshot its rows.
        if (const Table *table = schema_version_at(stream_, PG_INT64_MAX).shape.find(insertion->table))
            if (Oid leaf = first_leaf_from(*table, insertion->leaf); OidIsValid(leaf) && insertion->snapshot == 0)
                ConditionalLockRelationOid(leaf, AccessShareLock);
        due_.push_back(*insertion);
    }
}

bool Inserter::insert(Snapshot snapshot, const Shape &shape) {
    std::optional<core::Frontier> cursor = due_.empty() ? std::nullopt : feed::find_cursor(stream_);
    if (!cursor)
        return false;
    Progress progress = get_progress(stream_);
    int64 old_head = progress.head;
    LogWriter log(progress, *cursor);
    for (Insertion &insertion : due_) {
        std::optional<Standing> standing = Standing::find(insertion.group);
        Insertion before = insertion;
        int64 first = progress.head + 1;
        if (!standing || (OidIsValid(insertion.table) ? backfill(insertion, *standing, shape, snapshot, log)
                                                      : place_dead_letters(insertion.group, log))) {
            remove(insertion);
        } else if (progress.head >= first || insertion.leaf != before.leaf) {
            insertion.awaited_position = progress.head >= first && OidIsValid(insertion.table) ? first : 0;
            insertions.put(insertion);
        }
        if (OidIsValid(insertion.table) && progress.head >= first) {
            Hold hold = get_hold(insertion.group, nullptr);
            hold.last_piece = progress.head;
            store_hold(insertion.group, hold);
        }
    }
    log.finish();
    if (progress.head != old_head)
        store_progress(progress);
    return progress.head != old_head;
}

} // namespace trickle::relay
