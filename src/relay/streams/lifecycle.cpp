#include "relay/streams/lifecycle.hpp"

#include "feed/consumers/consumer.hpp"
#include "feed/capture/pending.hpp"
#include "feed/capture/setup.hpp"
#include "feed/consumers/subscribe.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/roles.hpp"
#include "relay/streams/capture.hpp"
#include "relay/streams/definition.hpp"
#include "relay/groups/group.hpp"
#include "relay/log/log.hpp"
#include "relay/delivery/snapshot.hpp"
#include "relay/log/worker.hpp"
#include "pg/ddl/dependants.hpp"
#include "relay/insertions/insertions.hpp"

namespace trickle::relay {

namespace {

void apply_options(Stream &stream, const pg::Options &options) {
    if (options.names("publication"))
        stream.publication = options.string("publication");
    if (options.names("resume_window") || stream.resume_window == 0)
        stream.resume_window = parse_resume_window(options.text("resume_window"));
}

Stream current(Oid view) {
    std::optional<Stream> stream = find_stream(view);
    if (!stream)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT), errmsg("the stream has been dropped"),
                errhint("Create it again."));
    return stream.value_or(Stream{});
}

void lock_whole(Oid view) {
    pg::lock(pg::Lock::Order, view, ExclusiveLock);
    pg::lock(pg::Lock::Retain, view, ExclusiveLock);
}

void require_tables(const Stream &stream) {
    if (stream.tables.empty() && stream.publication == nullptr)
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("a stream needs tables"),
                errhint("Name some, or give the option \"publication\"."));
}

void begin_capture(Stream &stream, const char *reason) {
    require_relay();
    lock_whole(stream.view);
    pg::run_as(pg::owner_of(stream.view), [&] {
        for (const char *name : std::exchange(stream.restored_tables, {}).value_or(pg::Vector<const char *>())) {
            stream.tables.push_back(
                RangeVarGetRelid(makeRangeVarFromNameList(pg::parse_qualified_name(name)), AccessShareLock, true));
            if (!OidIsValid(stream.tables.back()))
                ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE),
                        errmsg("table %s of stream \"%s\" does not exist", name, stream.name()),
                        errhint("Create it, or give the stream other tables with trickle.alter_stream()."));
        }
    });
    store_stream(stream);
    begin_history(stream, reason);
    summon_relay_at_commit();
}

/// The marks tell the relay from when on, or until when, the changes of a table count.
void move_capture(const Stream &stream) {
    for (const Root &root : roots_of(stream))
        LockRelationOid(root.table, AccessShareLock);
    Shape before = schema_version_at(stream.view, PG_INT64_MAX).shape, after = present_shape(stream);
    subscribe_to_new(stream.view, after);
    for (Oid leaf : after.leaves())
        if (!before.table_of(leaf)) {
            // A writer that is under way could commit after the mark, with a commit LSN from before it.
            feed::lock_out_writers(leaf, feed::find_source(leaf).value_or(feed::Source{}).method);
            feed::mark(leaf, feed::Mark::Altered);
        }
    for (Oid leaf : before.leaves())
        if (!after.table_of(leaf))
            feed::mark(leaf, feed::Mark::Altered);
    summon_relay_at_commit();
}

constexpr const char *restore_reason = "the database was restored from a dump";

pg::Vector<Oid> streams_naming(Oid table) {
    pg::Vector<Oid> views;
    for (const Stream &stream : all_streams())
        if (stream.tables.contains(table))
            views.push_back(stream.view);
    return views;
}

void follow_swaps(Oid view, const pg::Migration &migration) {
    if (!find_stream(view))
        return;
    pg::lock(pg::Lock::Order, view, ExclusiveLock);
    Stream before = current(view);
    pg::Vector<pg::Swap> swaps;
    // A view that keeps a renamed table's old name alive has no changes of its own.
    for (pg::Swap swap : migration.swaps)
        if (get_rel_relkind(swap.to) != RELKIND_VIEW || !pg::is_built_on(swap.to, swap.from))
            swaps.push_back(swap);
    pg::Vector<Oid> tables;
    for (Oid table : before.tables) {
        const pg::Swap *swap = std::ranges::find(swaps, table, &pg::Swap::from);
        tables.intern(swap == swaps.end() ? table : swap->to);
    }
    alter_stream(view, tables, pg::Options());
    Shape shape = present_shape(current(view));
    for (const Group &group : groups_of(view)) {
        Selection selection = Selection::load(lock_group(group).id, nullptr);
        for (pg::Swap swap : swaps)
            if (const Table *table = shape.find(swap.to); table && !before.tables.contains(swap.to))
                selection.add_successor(swap.from, *table);
        selection.store(group.id);
        for (pg::Swap swap : swaps)
            if (backfills_of(group).contains(swap.from)) {
                pg::lock(pg::Lock::Cursor, group.id, ExclusiveLock);
                ask_for_insertion(group, swap.to);
            }
    }
}

} // namespace

const pg::Follower stream_follower = {.kind = "stream",
                                      .users_of = streams_naming,
                                      .name_of = [](Oid view) -> const char * { return get_rel_name(view); },
                                      .follow = follow_swaps};

bool is_defined_as(const Stream &stream, pg::Vector<Oid> tables, const pg::Options &options) {
    Stream wanted{.tables = tables};
    apply_options(wanted, options);
    require_tables(wanted);
    return !stream.restored_tables && std::ranges::is_permutation(stream.tables, tables) &&
           pg::is_same_text(stream.publication, wanted.publication) &&
           DatumGetBool(DirectFunctionCall2(interval_eq, stream.resume_window, wanted.resume_window));
}

void create_stream(const char *name, const pg::Vector<Oid> &tables, const pg::Options &options) {
    Stream stream{.tables = tables};
    apply_options(stream, options);
    require_tables(stream);
    stream.view = create_stream_view(name);
    stream.window_consumer = add_stream_consumers(stream.view);
    begin_capture(stream, nullptr);
}

void alter_stream(Oid view, const std::optional<pg::Vector<Oid>> &tables, const pg::Options &options) {
    pg::lock(pg::Lock::Order, view, ExclusiveLock);
    pg::lock(pg::Lock::Retain, view, ShareLock);
    Stream stream = current(view);
    bool is_restored = stream.restored_tables.has_value();
    apply_options(stream, options);
    if (tables) {
        stream.tables = *tables;
        stream.restored_tables.reset();
    }
    bool has_other_tables = tables || options.names("publication");
    if (has_other_tables && !stream.restored_tables)
        require_tables(stream);
    store_stream(stream);
    if (is_restored)
        begin_capture(stream, restore_reason);
    else if (has_other_tables)
        move_capture(stream);
}

Stream hold_stream(Oid view) {
    if (current(view).restored_tables) {
        lock_whole(view);
        if (Stream stream = current(view); stream.restored_tables)
            begin_capture(stream, restore_reason);
    }
    pg::lock(pg::Lock::Retain, view, ShareLock);
    return current(view);
}

void forget_stream(Oid view) {
    lock_whole(view);
    std::optional<Stream> stream = find_stream(view);
    if (!stream)
        return;
    for (const Group &group : groups_of(view))
        remove_group(group);
    feed::remove_consumer(stream->window_consumer);
    feed::remove_consumer(view);
    remove_stream_rows(view);
}

} // namespace trickle::relay
