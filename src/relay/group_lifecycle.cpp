#include "relay/group_lifecycle.hpp"

#include "pg/locks.hpp"
#include "pg/nodes.hpp"
#include "relay/cursor.hpp"
#include "relay/group_code.hpp"
#include "relay/hints.hpp"
#include "relay/lease.hpp"
#include "relay/lifecycle.hpp"
#include "relay/transformation.hpp"
#include "relay/worker.hpp"

namespace trickle::relay {

namespace {

void check_options(const Group &group) {
    check_policies(group);
    if (group.handler)
        check_transformation(group);
}

void finish(const Group &group) {
    summon_relay_at_commit(group.handler != nullptr);
}

void change_options(const Stream &stream, Standing &standing, const Options &options) {
    Group &group = standing.group;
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
    if (!selects)
        return;

    bool is_sound = !standing.mismatch() && !standing.loss();
    resolve_selection(stream, standing);
    clear_poison(group);
    if (is_sound && standing.checkpoint.snapshot != 0) {
        end_lease(group);
        start_group(stream, standing, Start::Snapshot);
    } else if (is_sound) {
        store_hint(group.id, {get_hint(group.id).delivered});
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

feed::Consumer create_group(Group group) {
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
    start_group(stream, standing, group.start);
    finish(group);
    return group.id;
}

void alter_group(const Group &group, std::optional<bool> is_paused, const std::optional<Options> &options) {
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
    finish(group);
}

void reset_group(const Group &group, Start start) {
    // So that a loss which it has yet to find is behind the new start.
    await_relay();
    Stream stream = hold_stream(group.stream);
    Standing standing = Standing::of(lock_group(group));
    const char *mismatch = standing.mismatch(), *reason = mismatch ? mismatch : standing.loss();
    // A dump has the names in the options, and not what they stood for.
    if (standing.checkpoint.generation == 0) {
        resolve_selection(stream, standing);
        trust_group_functions(standing.group);
    } else if (start != Start::Checkpoint) {
        reload_selection(stream, standing);
    }
    if (start != Start::Checkpoint)
        standing.group.start = start;
    end_lease(group);
    reseed_group(stream, standing, start, reason ? reason : "it was reset");
    clear_poison(standing.group);
    finish(group);
}

void drop_group(const Group &group) {
    // Not hold_stream(), since a restored stream may be unable to start.
    pg::lock(pg::Lock::Retain, group.stream, ShareLock);
    remove_group(lock_group(group).id);
    finish(group);
}

} // namespace trickle::relay
