#include "relay/groups/lifecycle.hpp"

#include "pg/session/locks.hpp"
#include "pg/trees/nodes.hpp"
#include "relay/groups/cursor.hpp"
#include "relay/transformations/group_code.hpp"
#include "relay/groups/checkpoint.hpp"
#include "relay/groups/lease.hpp"
#include "relay/streams/lifecycle.hpp"
#include "relay/transformations/transformation.hpp"
#include "relay/log/worker.hpp"
#include "relay/streams/columns.hpp"
#include "relay/groups/backlog.hpp"
#include "relay/groups/seek.hpp"
#include "relay/insertions/insertions.hpp"
#include "relay/streams/capture.hpp"
#include "pg/fence.hpp"

namespace trickle::relay {

namespace {

void check_options(const Group &group) {
    check_policies(group);
    selected_ops(group.options);
    partition_count(group.options);
    if (group.handler)
        check_transformation(group);
}

void finish(const Group &group, bool narrows = false) {
    // The relay sees to it if this cannot.
    if (std::optional<Stream> stream = find_stream(group.stream); stream && narrows)
        fit_capture(*stream);
    summon_relay_at_commit(group.handler != nullptr);
}

void change_options(const Stream &stream, Standing &standing, const pg::Options &options) {
    Group &group = standing.group;
    pg::Options changes = group.options.changes_to(group.options.merged_with(options));
    if (options.names("callback")) {
        require_stream_owner(stream.view);
        group.search_path = group.handler ? group.search_path : pinned_search_path();
    }
    group.options = group.options.merged_with(options);
    if (options.names("callback"))
        trust_group_functions(group);
    bool selects = std::ranges::any_of(selection_options, [&](const char *key) { return options.names(key); });
    if (selects && !group.handler && !group.options.has("callback"))
        group.search_path = pinned_search_path();
    check_options(group);
    store_group(group);
    bool has_new_partitions = changes.names("partitions") || changes.names("partition_by");
    if (has_new_partitions && standing.checkpoint.store_generation != 0) {
        standing.require_sound();
        repartition(standing);
        clear_poison(group);
    }
    if (!selects)
        return;

    bool is_sound = !standing.mismatch() && !standing.loss();
    resolve_selection(stream, standing, has_new_partitions);
    clear_poison(group);
    if (changes.names("tables"))
        look_for_backfills_again(standing);
    const Checkpoint &checkpoint = standing.checkpoint;
    // While this transaction has the stream to itself, no change can have been put in order behind the snapshot.
    if (is_sound && checkpoint.snapshot != 0 && checkpoint.position == standing.progress.head &&
        pg::is_locked(pg::Lock::Order, stream.view, ExclusiveLock)) {
        end_leases(group);
        start_group(stream, standing, Start::Snapshot);
    } else if (is_sound && (checkpoint.snapshot != 0 || checkpoint.later_snapshot != 0)) {
        queue_snapshot(stream, standing);
    } else if (is_sound) {
        standing.forget_hints(true);
        standing.save_at(standing.checkpoint.position);
    }
}

} // namespace

const char *pinned_search_path() {
    StringInfo path = makeStringInfo();
    for (Oid schema : pg::oids(fetch_search_path(false)))
        if (const char *name = get_namespace_name(schema); name && !isTempNamespace(schema))
            appendStringInfo(path, "%s, ", quote_identifier(name));
    // Left out, it would come first, and a reader's temporary table could stand in for one of the owner's.
    return psprintf("%spg_temp", path->data);
}

feed::ConsumerId create_group(Group group, std::span<const Oid> left_out_of_snapshot) {
    group.search_path = pinned_search_path();
    if (group.handler || group.options.has("callback")) {
        require_stream_owner(group.stream);
        trust_group_functions(group);
    }
    check_options(group);
    Stream stream = hold_stream(group.stream);
    add_group(group);
    Standing standing = Standing::of(group);
    resolve_selection(stream, standing);
    start_group(stream, standing, group.start, left_out_of_snapshot);
    finish(group, group.options.has("columns"));
    return group.id;
}

void alter_group(const Group &group, std::optional<bool> is_paused, const std::optional<pg::Options> &options) {
    if (is_paused == false)
        await_relay();
    Stream stream = hold_stream(group.stream);
    Standing standing = Standing::of(lock_group(group));
    if (options)
        change_options(stream, standing, *options);
    if (is_paused) {
        bool was_held = std::exchange(standing.group.is_paused, *is_paused) || standing.group.poison_change;
        *is_paused ? store_group(standing.group) : clear_poison(standing.group);
        if (!*is_paused) {
            standing.require_sound();
            resume_group(stream, standing, !was_held);
        }
    }
    finish(group, options && options->has("columns"));
}

bool replace_group(const Group &group, const Group &wanted) {
    pg::Options changes = group.options.changes_to(wanted.options).without("start");
    bool has_other_handler = !pg::is_same_text(group.handler, wanted.handler);
    if (has_other_handler) {
        hold_stream(group.stream);
        Group changed = lock_group(group);
        changed.handler = wanted.handler;
        changed.search_path = pinned_search_path();
        trust_group_functions(changed);
        store_group(changed);
    } else if (changes.keys().empty()) {
        return false;
    }
    alter_group(group, std::nullopt, changes);
    return true;
}

void reset_group(const Group &group, Start start, const char *at) {
    // So that a loss which it has yet to find is behind the new start.
    await_relay();
    Stream stream = hold_stream(group.stream);
    Standing standing = Standing::of(lock_group(group));
    if (start == Start::Position || start == Start::Time) {
        seek_group(standing, start, at);
        end_leases(group);
        clear_poison(standing.group);
        return finish(group);
    }
    const char *mismatch = standing.mismatch(), *reason = mismatch ? mismatch : standing.loss_ahead();
    // A dump has the names in the options, and not what they stood for.
    if (standing.checkpoint.store_generation == 0) {
        resolve_selection(stream, standing);
        trust_group_functions(standing.group);
    } else if (start != Start::Checkpoint) {
        reload_selection(stream, standing,
                         start == Start::Resume &&
                             has_changes_between(standing, standing.position(), standing.progress.restarted_at));
    }
    if (start != Start::Checkpoint && start != Start::Resume)
        standing.group.start = start;
    end_leases(group);
    reseed_group(stream, standing, start, reason ? reason : "it was reset");
    clear_poison(standing.group);
    finish(group);
}

void backfill_group(const Group &group, const pg::Vector<Oid> &tables) {
    Shape shape = present_shape(hold_stream(group.stream));
    Standing standing = Standing::of(lock_group(group, ShareLock));
    standing.require_sound();
    pg::lock(pg::Lock::Cursor, group.id, ExclusiveLock);
    for (Oid root : tables) {
        const Table *table = shape.find(root);
        if (!table || !standing.selection.choice_for(root))
            ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE),
                    errmsg("%s does not get table %s", group.description(), pg::qualified_name(root)),
                    errhint("Add it to the stream, and to the group's option \"tables\" if it has that."));
        else if (table->key.empty())
            ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                    errmsg("cannot backfill table %s, which has no key", table->name),
                    errdetail("A reader could not tell which of its rows it already has."),
                    errhint("Give it a primary key, or call trickle.reset_group() for a whole snapshot."));
        ask_for_insertion(group, root);
    }
}

void alter_groups(Oid stream, bool is_paused) {
    for (const Group &group : groups_of(stream)) {
        if (group.is_sync)
            continue;
        if (Standing standing = Standing::of(group); !is_paused && (standing.mismatch() || standing.loss()))
            ereport(WARNING, errcode(pg::reseed_required),
                    errmsg("%s is not resumed, since it has to be reset", group.description()),
                    errhint("Look at trickle.health()."));
        else
            alter_group(group, is_paused, std::nullopt);
    }
}

void drop_group(const Group &group) {
    // Not hold_stream(), since a restored stream may be unable to start.
    pg::lock(pg::Lock::Retain, group.stream, ShareLock);
    remove_group(lock_group(group));
    finish(group);
}

} // namespace trickle::relay
