#include "feed/consumers/subscribe.hpp"

#include "feed/buffers/buffer.hpp"
#include "feed/capture/capture.hpp"
#include "feed/consumers/cleanup.hpp"
#include "feed/consumers/janitor.hpp"
#include "feed/capture/method.hpp"
#include "feed/capture/pending.hpp"
#include "feed/capture/remains.hpp"
#include "feed/capture/setup.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/session/locks.hpp"
#include "feed/consumers/ahead.hpp"
#include "feed/capture/restored_methods.hpp"

extern "C" {
#include "catalog/pg_inherits.h"
}

namespace trickle::feed {

namespace {

bool satisfies(const std::optional<Source> &source, const Interest &interest) {
    return source && source->is_read && bms_is_subset(interest.columns, source->columns) &&
           (!interest.is_ordered || (source->is_ordered && bms_is_empty(source->omitted))) &&
           source->is_logged == should_be_logged(*source) && is_working(*source);
}

pg::Vector<Interest> unmet_among(std::span<const Interest> interests) {
    pg::Vector<Interest> unmet;
    for (const Interest &interest : interests)
        if (!satisfies(find_source(interest.source), interest))
            unmet.push_back(interest);
    return unmet;
}

/// From this many on, sources are too many to each have a table made or dropped in one transaction.
constexpr int many_sources = 32;

void ensure_capture(const Interest &interest, Oid shared_segment) {
    lock_out_writers(interest.source, interest.method);
    bool is_new = !find_source(interest.source);
    Source source = working_source(interest.source, interest.method, shared_segment);
    if (is_new && interest.method == Method::Wal && pg::is_permanent(source.relation)) {
        source.wants_wal = true;
        ask_for_decoder();
    }
    if (!std::exchange(source.is_read, true))
        start_retention(source.relation, latest_frontier());
    if (interest.is_ordered && !std::exchange(source.is_ordered, true) && source.method == Method::Trigger)
        source.proof = add_capture_triggers(source);
    source.omitted = interest.is_ordered ? nullptr : source.omitted;
    source.columns = bms_union(source.columns, interest.columns);
    source.layout_version++;
    store_widened_at(source.relation, latest_frontier());
    store_source(source);
    fit_durability(source.relation);
}

Oid share_segment_among(const pg::Vector<Interest> &unmet) {
    auto needs_buffer = [](const Interest &interest) {
        std::optional<Source> source = find_source(interest.source);
        return !source || !is_working(*source);
    };
    return unmet.size() >= many_sources && std::ranges::count_if(unmet, needs_buffer) >= many_sources
               ? create_shared_segment(unmet[0].source)
               : InvalidOid;
}

bool is_ordered(const Subscription &subscription) {
    return subscription.ordered_since.has_value();
}

Bitmapset *omitted_by_all(std::span<const Subscription> subscriptions) {
    std::optional<Bitmapset *> omitted;
    for (const Subscription &each : subscriptions)
        if (is_ordered(each))
            omitted = omitted ? bms_intersect(*omitted, each.omitted) : each.omitted;
    return omitted.value_or(nullptr);
}

/// Stops capturing what nobody wants any more.
void release(Oid relation) {
    std::optional<Source> source = find_source(relation);
    if (!source)
        return;
    pg::Vector<Subscription> others = subscriptions_to(relation);
    Bitmapset *wanted = nullptr;
    for (const Subscription &other : others)
        wanted = bms_add_members(wanted, other.columns);
    // Open writers may go on capturing too much, which is harmless, so narrowing needs no lock on them.
    bool stays_ordered = std::ranges::any_of(others, is_ordered);
    Bitmapset *omitted = omitted_by_all(others.span());
    if (others.empty() || !bms_equal(wanted, source->columns) || source->is_ordered != stays_ordered ||
        !bms_equal(omitted, source->omitted)) {
        source->omitted = omitted;
        source->is_ordered = stays_ordered;
        source->is_read = !others.empty();
        source->wants_wal &= source->is_read;
        source->columns = wanted;
        source->layout_version++;
        store_source(*source);
    }
    if (others.empty())
        worker::Task(janitor).summon_at_commit();
    else
        clean_up(relation);
}

} // namespace

Method method_for_new(std::span<const Oid> family) {
    Method method = Method::Trigger;
    for (Oid table : family)
        if (std::optional<Source> source = find_source(table)) {
            if (!source->wants_wal)
                return Method::Trigger;
            method = Method::Wal;
        }
    return method;
}

void provide_capture(std::span<const Interest> interests) {
    pg::Vector<Interest> unmet = unmet_among(interests);
    // Writers come through the parent, and then take its partitions in any order.
    for (const Interest &interest : unmet)
        if (OidIsValid(interest.parent) && unmet.size() > 1)
            LockRelationOid(interest.parent, ShareRowExclusiveLock);
    Oid shared_segment = share_segment_among(unmet);
    for (const Interest &interest : unmet)
        ensure_capture(interest, shared_segment);
}

void subscribe(ConsumerId consumer, std::span<const Interest> interests, bool has_long_work) {
    // Cleanup cannot see this consumer's cursor until it commits, so keep cleanup out until then.
    for (const Interest &interest : interests)
        pg::lock(pg::Lock::Feed, interest.source, ShareLock);
    if (has_long_work)
        capture_ahead(unmet_among(interests).span());
    provide_capture(interests);
    std::optional<core::Frontier> now;
    for (const Interest &interest : interests) {
        apply_restored_method(interest.source);
        std::optional<core::Frontier> since;
        if (interest.is_ordered) {
            require_captured(interest.source);
            now = now ? now : present_frontier();
            // One whose capture is only being mended keeps what it has yet to read.
            since = find_subscription(consumer, interest.source).value_or(Subscription{}).ordered_since;
            since = since ? since : now;
        }
        store_subscription({consumer, interest.source, bms_copy(interest.columns), since, nullptr, interest.route});
    }
    if (!find_cursor(consumer))
        store_cursor(consumer, latest_frontier());
    pg::wait_point("subscribed");
}

void omit_columns(Subscription subscription, Bitmapset *omitted) {
    Oid relation = subscription.source;
    bool widens = !bms_is_subset(subscription.omitted, omitted);
    if (widens) {
        pg::lock(pg::Lock::Feed, relation, ShareLock);
        lock_out_writers(relation, find_source(relation).value_or(Source{}).method);
        // Another may have widened it meanwhile.
        omitted =
            bms_intersect(omitted, find_subscription(subscription.consumer, relation).value_or(subscription).omitted);
    } else if (bms_equal(subscription.omitted, omitted) || !ConditionalLockRelationOid(relation, AccessShareLock) ||
               !pg::try_lock(pg::Lock::Feed, relation, ExclusiveLock)) {
        return;
    }
    std::optional<Source> source = find_source(relation);
    if (!source || !find_subscription(subscription.consumer, relation))
        return;
    subscription.omitted = omitted;
    store_subscription(subscription);
    source->omitted =
        widens ? bms_intersect(source->omitted, omitted) : omitted_by_all(subscriptions_to(relation).span());
    source->layout_version++;
    store_source(*source);
}

void end_subscriptions(ConsumerId consumer, std::span<const Oid> except) {
    for (const Subscription &old : subscriptions_of(consumer)) {
        if (std::ranges::binary_search(except, old.source))
            continue;
        pg::lock(pg::Lock::Feed, old.source, ExclusiveLock);
        remove_subscription(consumer, old.source);
        release(old.source);
    }
}

void unsubscribe(ConsumerId consumer) {
    pg::Vector<Subscription> all = subscriptions_of(consumer);
    for (const Subscription &old : all) {
        pg::lock(pg::Lock::Feed, old.source, ExclusiveLock);
        remove_subscription(consumer, old.source);
        if (std::optional<Source> source = find_source(old.source);
            source && (all.size() < many_sources || !pg::exists(old.source)) && subscriptions_to(old.source).empty())
            remove_capture(*source);
        else
            release(old.source);
    }
    remove_cursor(consumer);
    forget_wal_sources(consumer);
}

bool is_unclaimed(const Source &source) {
    return source.is_read && subscriptions_to(source.relation).empty();
}

bool remove_if_unused(Oid relation) {
    if (std::optional<Source> source = find_source(relation); source && is_unclaimed(*source) && pg::exists(relation)) {
        if (!pg::try_lock(pg::Lock::Feed, relation, ExclusiveLock))
            return false;
        release(relation);
    }
    auto unused = [&] {
        std::optional<Source> source = find_source(relation);
        bool is_gone = !pg::exists(relation) && !find_remains(relation) &&
                       std::ranges::none_of(subscriptions_to(relation), is_ordered);
        return source && (is_gone || (!source->is_read && !source->wants_wal)) ? source : std::nullopt;
    };
    if (!unused())
        return true;
    pg::lock(pg::Lock::Feed, relation, ExclusiveLock);
    if (!ConditionalLockRelationOid(relation, ShareRowExclusiveLock))
        return false;
    if (std::optional<Source> source = unused())
        remove_capture(*source);
    return true;
}

namespace {

bool can_capture_now(Oid table) {
    if (!CheckRelationOidLockedByMe(table, AccessExclusiveLock, false))
        return false;
    Relation relation = table_open(table, NoLock);
    bool is_plain = relation->rd_rel->relam == HEAP_TABLE_AM_OID && !RelationUsesLocalBuffers(relation);
    table_close(relation, NoLock);
    return is_plain;
}

void extend(const Subscription &model, const pg::Vector<Oid> &tables, Method method) {
    pg::Vector<Interest> interests;
    for (Oid table : tables) {
        if (find_subscription(model.consumer, table))
            continue;
        if (!can_capture_now(table))
            return;
        Bitmapset *columns = nullptr;
        for (int column : pg::members(model.columns))
            if (const char *name = get_attname(model.source, static_cast<AttrNumber>(column), true))
                columns = bms_add_member(columns, get_attnum(table, name));
        interests.push_back({table, bms_del_member(columns, InvalidAttrNumber), method});
    }
    if (!interests.empty())
        subscribe(model.consumer, interests.span());
}

} // namespace

void extend_subscriptions(Oid relation) {
    check_stack_depth();
    for (Oid parent : pg::parents_of(relation))
        extend_subscriptions(parent);
    pg::Vector<Oid> tables;
    for (Oid table : pg::oids(find_all_inheritors(relation, NoLock, nullptr)))
        if (get_rel_relkind(table) == RELKIND_RELATION)
            tables.push_back(table);
    // The oldest is the least likely to be new.
    std::ranges::sort(tables);
    const Oid *model = std::ranges::find_if(tables, [](Oid table) { return find_source(table).has_value(); });
    for (const Subscription &subscription :
         model == tables.end() ? pg::Vector<Subscription>() : subscriptions_to(*model))
        if (!subscription.ordered_since)
            extend(subscription, tables, method_for_new(tables.span()));
}

} // namespace trickle::feed
