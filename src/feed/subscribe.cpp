#include "feed/subscribe.hpp"

#include "feed/buffer.hpp"
#include "feed/capture.hpp"
#include "pg/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/locks.hpp"

namespace trickle::feed {

namespace {

core::Frontier latest_frontier() {
    return committed_frontier(GetLatestSnapshot());
}

bool is_working(const Source &source) {
    Relation table = table_open(source.relation, AccessShareLock);
    bool captures = !source.uses_triggers || capture_trigger_stamp(table) != 0;
    table_close(table, NoLock);
    return captures && is_buffer_intact(source.buffer) && find_cleaned_through(source.relation);
}

bool satisfies(const std::optional<Source> &source, const Interest &interest) {
    return source && bms_is_subset(interest.columns, source->columns) && is_working(*source);
}

void remove_capture(const Source &source) {
    if (Relation table = source.uses_triggers ? try_table_open(source.relation, AccessExclusiveLock) : nullptr) {
        drop_capture_triggers(table);
        table_close(table, NoLock);
    }
    pg::drop_object(RelationRelationId, source.buffer);
    remove_source(source.relation);
}

void ensure_capture(const Interest &interest) {
    if (satisfies(find_source(interest.source), interest))
        return;

    // With the writers out, every later one captures with the new layout.
    if (!interest.uses_triggers)
        pg::lock(pg::Lock::Refresh, interest.source, ExclusiveLock);
    Relation table = table_open(interest.source, interest.uses_triggers ? ShareRowExclusiveLock : AccessShareLock);
    if (interest.uses_triggers && table->rd_refcnt > 1)
        ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
                errmsg("cannot start capturing table \"%s\" while a query of this session is using it",
                       RelationGetRelationName(table)),
                errhint("Make this call in a statement that does not use the table."));
    table_close(table, NoLock);

    std::optional<Source> old = find_source(interest.source);
    Source source = old.value_or(Source{interest.source, InvalidOid, interest.uses_triggers, nullptr, 0, 0});
    if (!old || !is_working(*old)) {
        if (old)
            remove_capture(*old);
        source.buffer = create_buffer(source.relation);
        if (source.uses_triggers)
            add_capture_triggers(source.relation);
        store_cleaned_through(source.relation, latest_frontier());
    }
    source.columns = bms_union(source.columns, interest.columns);
    source.widened_at = frontier_datum(latest_frontier());
    source.layout_version++;
    store_source(source);
}

/// Stops capturing what nobody wants any more.
void release(Oid relation) {
    std::optional<Source> source = find_source(relation);
    if (!source)
        return;
    pg::Vector<Subscription> others = subscriptions_to(relation);
    if (others.empty()) {
        remove_capture(*source);
        return;
    }
    Bitmapset *wanted = nullptr;
    for (const Subscription &other : others)
        wanted = bms_add_members(wanted, other.columns);
    // Open writers may go on capturing too much, which is harmless, so narrowing needs no lock on them.
    if (!bms_equal(wanted, source->columns) && SearchSysCacheExists1(RELOID, ObjectIdGetDatum(relation))) {
        source->columns = wanted;
        source->layout_version++;
        store_source(*source);
    }
    clean_up(relation);
}

/// Returns whether there were any.
bool remove_read_batches(Oid relation) {
    std::optional<Source> source = find_source(relation);
    std::optional<core::Frontier> cleaned = find_cleaned_through(relation);
    if (!source || !cleaned || !is_buffer_intact(source->buffer))
        return false;

    core::Memory &memory = pg::arena();
    std::optional<core::Frontier> slowest;
    for (const Subscription &subscription : subscriptions_to(relation)) {
        core::Frontier cursor = find_cursor(subscription.consumer).value_or(core::Frontier{});
        slowest = slowest ? pg::call_core([&] { return core::meet(*slowest, cursor, memory); }) : cursor;
    }
    // A consumer that is further behind than this has to reseed, and the mark must not go back for it.
    if (!slowest || !slowest->sees_all_of(*cleaned))
        return false;
    pg::wait_point("cleanup");

    bool removed = false;
    BufferScan scan(source->buffer, *cleaned, *slowest, RowExclusiveLock);
    for (; scan.next(); removed = true)
        scan.remove();
    scan.end();
    if (removed)
        store_cleaned_through(relation, *slowest);
    return removed;
}

} // namespace

void subscribe(Consumer consumer, std::span<const Interest> interests) {
    // Cleanup cannot see this consumer's cursor until it commits, so keep cleanup out until then.
    for (const Interest &interest : interests)
        pg::lock(pg::Lock::Feed, interest.source, ShareLock);
    for (const Interest &interest : interests) {
        ensure_capture(interest);
        store_subscription({consumer, interest.source, bms_copy(interest.columns)});
    }
    if (!find_cursor(consumer))
        store_cursor(consumer, latest_frontier());
    pg::wait_point("subscribed");
}

void end_subscriptions(Consumer consumer, std::span<const Oid> except) {
    for (const Subscription &old : subscriptions_of(consumer)) {
        if (std::ranges::find(except, old.source) != except.end())
            continue;
        pg::lock(pg::Lock::Feed, old.source, ExclusiveLock);
        remove_subscription(consumer, old.source);
        release(old.source);
    }
}

void unsubscribe(Consumer consumer) {
    end_subscriptions(consumer, {});
    remove_cursor(consumer);
}

void clean_up(Oid relation) {
    // New subscribers wait for this lock, which is worth it only if something is about to vanish.
    if (pg::try_lock(pg::Lock::Feed, relation, ExclusiveLock) && !remove_read_batches(relation))
        pg::unlock(pg::Lock::Feed, relation, ExclusiveLock);
}

} // namespace trickle::feed
