#include "feed/cap.hpp"

#include "feed/buffer.hpp"
#include "feed/cleanup.hpp"
#include "feed/janitor.hpp"
#include "feed/reader.hpp"
#include "pg/fence.hpp"
#include "pg/roles.hpp"

extern "C" {
#include "catalog/pg_db_role_setting.h"
}

namespace trickle::feed {

namespace {

constexpr std::string_view setting_prefix = "trickle.max_retention=";

/// What ALTER ROLE has set, in kilobytes; for all databases if `database` is invalid.
std::optional<int> role_setting(Oid role, Oid database) {
    Relation catalog = table_open(DbRoleSettingRelationId, AccessShareLock);
    ScanKeyData keys[2];
    ScanKeyInit(&keys[0], Anum_pg_db_role_setting_setdatabase, BTEqualStrategyNumber, F_OIDEQ, database);
    ScanKeyInit(&keys[1], Anum_pg_db_role_setting_setrole, BTEqualStrategyNumber, F_OIDEQ, role);
    SysScanDesc scan = systable_beginscan(catalog, DbRoleSettingDatidRolidIndexId, true, nullptr, 2, keys);
    HeapTuple tuple = systable_getnext(scan);
    bool is_null = true;
    Datum settings =
        tuple ? heap_getattr(tuple, Anum_pg_db_role_setting_setconfig, RelationGetDescr(catalog), &is_null) : 0;
    std::optional<int> found;
    for (const char *setting : is_null ? pg::Vector<const char *>() : pg::text_array_items(settings))
        if (int value; std::string_view(setting).starts_with(setting_prefix) &&
                       parse_int(setting + setting_prefix.size(), &value, GUC_UNIT_KB, nullptr))
            found = value;
    systable_endscan(scan);
    table_close(catalog, AccessShareLock);
    return found;
}

int64 cap_of(Oid role) {
    return int64{1024} *
           role_setting(role, MyDatabaseId).value_or(role_setting(role, InvalidOid).value_or(max_retention));
}

struct Hold {
    Subscription subscription;
    Oid owner;
    /// At first the size of the buffer, which is cheap to tell and never less.
    int64 bytes;
};

/// Consumers of one source share its batches, so only the one that is furthest behind counts.
int64 held_back(std::span<const Hold> largest_first) {
    pg::Vector<Oid> counted;
    int64 total = 0;
    for (const Hold &hold : largest_first)
        if (!counted.contains(hold.subscription.source)) {
            counted.push_back(hold.subscription.source);
            total += hold.bytes;
        }
    return total;
}

int64 backlog_bytes(const Subscription &subscription) {
    std::optional<core::Frontier> cursor = live_cursor(subscription.consumer, subscription.source);
    std::optional<Backlog> backlog =
        cursor ? measure_backlog(subscription.source, *cursor, latest_frontier()) : std::nullopt;
    return backlog ? backlog->stored_bytes() : 0;
}

} // namespace

pg::Vector<Subscription> subscriptions_over_cap(std::span<const Source> sources) {
    pg::Vector<Hold> holds;
    pg::Vector<Oid> owners;
    for (const Source &source : sources) {
        int64 size = 0;
        for (Oid segment : source.segments)
            size += segment_size(segment);
        for (const Subscription &subscription : subscriptions_to(source.relation))
            if (get_rel_name(subscription.consumer) != nullptr)
                owners.intern(holds.push_back({subscription, pg::owner_of(subscription.consumer), size}).owner);
    }

    pg::Vector<Subscription> over;
    for (Oid owner : owners) {
        pg::Vector<Hold> own;
        for (const Hold &hold : holds)
            if (hold.owner == owner)
                own.push_back(hold);
        int64 cap = cap_of(owner);
        if (held_back(own.span()) <= cap)
            continue;
        for (Hold &hold : own)
            hold.bytes = backlog_bytes(hold.subscription);
        std::ranges::sort(own, std::greater(), &Hold::bytes);
        for (std::span<const Hold> rest = own.span(); !rest.empty() && held_back(rest) > cap; rest = rest.subspan(1))
            over.push_back(rest[0].subscription);
    }
    return over;
}

void cut_off(Oid source, std::span<const Subscription> over_cap) {
    pg::Vector<Consumer> consumers;
    for (const Subscription &subscription : over_cap)
        if (subscription.source == source)
            consumers.push_back(subscription.consumer);
    // With no consumer left that could read them, batches would pile up for nobody.
    pg::Vector<Subscription> all = subscriptions_to(source);
    auto is_live = [&](const Subscription &each) { return live_cursor(each.consumer, source).has_value(); };
    std::optional<core::Frontier> cleaned = find_cleaned_through(source);
    bool is_for_nobody = cleaned && std::ranges::none_of(all, is_live) &&
                         measure_backlog(source, *cleaned, latest_frontier(), 1).value_or(Backlog{}).batches > 0;
    if (consumers.empty() && !is_for_nobody)
        return;
    abandon(source, consumers.span());
    for (Consumer consumer : consumers)
        if (!live_cursor(consumer, source))
            ereport(WARNING, errcode(pg::history_lost),
                    errmsg("%s has fallen too far behind table %s, and has to be rebuilt", pg::qualified_name(consumer),
                           pg::qualified_name(source)),
                    errhint("Refresh it more often, or raise trickle.max_retention for its owner."));
}

} // namespace trickle::feed
