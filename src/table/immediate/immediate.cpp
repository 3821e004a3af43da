#include "table/immediate/immediate.hpp"

#include "feed/capture/capture.hpp"
#include "feed/capture/setup.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/snapshots.hpp"
#include "table/refresh/upstream.hpp"

extern "C" {
#include "catalog/partition.h"
}

namespace trickle::table {

namespace {

struct Maintained {
    Oid table;
    pg::Vector<Oid> relations;
    bool uses_definitions;
};

const pg::Catalog<Maintained> enlisted("immediate", [](Maintained &row, pg::Columns &column) {
    column("stream_table", row.table);
    column("relations", row.relations);
    column("uses_definitions", row.uses_definitions);
});

/// Tables that share a relation, directly or through others. With a lock for each table alone, two transactions that
/// write the same relations in the same order could still take them in different orders.
struct Circle {
    /// Those with a refresh lock, in order of OID.
    pg::Vector<Oid> stream_tables;
    pg::Vector<Oid> relations;
};

struct Reading {
    Oid relation;
    Oid table;
    Circle *circle;
};

/// This backend's copy of the catalog.
struct Roster {
    MemoryContext context = nullptr;
    bool is_current = false;
    /// Invalid while the extension is not installed, and then any invalidation may be its arrival.
    Oid catalog = InvalidOid;
    /// In order of relation, then of table.
    pg::Vector<Reading> readings;
    pg::Vector<Oid> users_of_definitions;
    /// Then it is empty, so that writers go on and IMMEDIATE tables fall behind.
    bool is_of_other_version = false;
} roster;

std::span<Reading> readings_of(Oid relation) {
    return {std::ranges::lower_bound(roster.readings, relation, {}, &Reading::relation),
            std::ranges::upper_bound(roster.readings, relation, {}, &Reading::relation)};
}

/// Another extension's script may write to a source, so pg::is_installed() would not do.
bool has_roster() {
    if (IsBinaryUpgrade || !OidIsValid(get_namespace_oid(pg::store_schema, true)))
        return false;
    Oid extension = get_extension_oid("trickle", true);
    return OidIsValid(extension) && !(creating_extension && CurrentExtensionObject == extension) &&
           !pg::is_other_version();
}

void draw_circle(Oid table, Circle &circle) {
    pg::Vector<Oid> members = {table};
    for (int i = 0; i < members.size(); i++)
        for (Reading &own : roster.readings)
            for (Reading &other :
                 own.table == members[i] && !own.circle ? readings_of(own.relation) : std::span<Reading>()) {
                other.circle = &circle;
                members.intern(other.table);
                circle.relations.push_back(other.relation);
            }
    circle.relations.sort_distinct();
    circle.stream_tables = subscribed_closure(members.span());
}

void read_roster() {
    roster.catalog = enlisted.oid();
    for (const Maintained &row : enlisted.select({})) {
        // It may have been dropped where no event trigger fires.
        if (!pg::exists(row.table))
            continue;
        roster.readings.push_back({row.table, row.table});
        if (row.uses_definitions)
            roster.users_of_definitions.push_back(row.table);
        for (Oid relation : row.relations)
            roster.readings.push_back({relation, row.table});
    }
    std::ranges::sort(roster.readings, {}, [](const Reading &r) { return std::pair(r.relation, r.table); });
    for (const Reading &reading : roster.readings)
        if (reading.circle == nullptr)
            draw_circle(reading.table, *pg::make<Circle>());
}

void load_roster() {
    static bool is_overtaken;
    if (roster.context == nullptr) {
        roster.context = pg::make_context("trickle immediate tables", CacheMemoryContext);
        CacheRegisterRelcacheCallback(
            [](Datum, Oid relation) {
                if (!OidIsValid(relation) || !OidIsValid(roster.catalog) || relation == roster.catalog)
                    roster.is_current = !(is_overtaken = true);
            },
            0);
    }
    while (!roster.is_current) {
        is_overtaken = false;
        MemoryContextReset(roster.context);
        roster = {roster.context};
        pg::in_context(roster.context, [] {
            if (has_roster())
                read_roster();
            else
                roster.is_of_other_version = !IsBinaryUpgrade && pg::is_other_version();
        });
        roster.is_current = !is_overtaken;
    }
}

/// DDL has its relation locked when it comes to maintain a table, and the holder of the turn may go on to DDL. So we
/// wait for either kind of lock while we hold none of the other.
void lock_circle(const Circle &circle) {
    // A conditional request fails behind one that is queued, even if that waits for a lock of ours.
    auto is_mine = [](Oid member) { return CheckRelationOidLockedByMe(member, RowShareLock, true); };
    for (;;) {
        CHECK_FOR_INTERRUPTS();
        for (Oid table : circle.stream_tables)
            pg::lock(pg::Lock::Refresh, table, ExclusiveLock);
        const Oid *busy = std::ranges::find_if_not(circle.relations, [&](Oid member) {
            return is_mine(member) || ConditionalLockRelationOid(member, AccessShareLock);
        });
        if (busy == circle.relations.end())
            return;
        for (const Oid *member = circle.relations.begin(); member != busy; member++)
            if (!is_mine(*member))
                UnlockRelationOid(*member, AccessShareLock);
        for (Oid table : circle.stream_tables)
            pg::unlock(pg::Lock::Refresh, table, ExclusiveLock);
        LockRelationOid(*busy, AccessShareLock);
        UnlockRelationOid(*busy, AccessShareLock);
    }
}

void require_fit_source(const Compiled &compiled, Oid table) {
    if (std::optional<feed::Source> source = feed::find_source(table); source && source->wants_wal)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("an IMMEDIATE stream table cannot read table \"%s\"", get_rel_name(table)),
                errdetail("That table is captured from the WAL, where a change shows only once it is committed."),
                errhint("Call trickle.set_capture() with TRIGGER, or use another refresh mode."));
    // Its errors become those of whoever refreshes the other table.
    if (compiled.upstream.contains(table) &&
        pg_class_aclcheck(table, pg::owner_of(compiled.definition.table), ACL_TRIGGER) != ACLCHECK_OK)
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("permission denied to build an IMMEDIATE stream table on \"%s\"", get_rel_name(table)),
                errhint("Grant TRIGGER on it to the stream table's owner."));
}

} // namespace

void enlist(const Compiled &compiled) {
    const Definition &definition = compiled.definition;
    if (!definition.is_maintained())
        return;
    load_roster();
    auto is_known = [&](Oid relation) {
        return std::ranges::count(readings_of(relation), definition.table, &Reading::table) > 0;
    };
    if (std::ranges::count(roster.readings, definition.table, &Reading::table) == compiled.written_through.size() + 1 &&
        std::ranges::all_of(compiled.written_through, is_known) &&
        roster.users_of_definitions.contains(definition.table) == compiled.uses_definitions)
        return;

    pg::Vector<Oid> parents, tables;
    for (const Partition &partition : compiled.partitions)
        if (Oid parent = compiled.circuit().sources[static_cast<int>(partition.source)].table;
            !is_known(partition.table)) {
            tables.push_back(partition.table);
            if (parent != partition.table && !is_known(parent))
                parents.intern(parent);
        }
    // Writers come through the parent, and then take its partitions in any order.
    for (Oid parent : parents)
        LockRelationOid(parent, ShareRowExclusiveLock);
    for (Oid table : tables) {
        feed::lock_out_writers(table,
                               compiled.upstream.contains(table) ? feed::Method::Refresh : feed::Method::Trigger);
        require_fit_source(compiled, table);
        if (IsolationUsesXactSnapshot() &&
            feed::has_backlog(table, feed::committed_frontier(GetTransactionSnapshot()), feed::latest_frontier()))
            pg::snapshot_too_old(
                psprintf("Table \"%s\" was changed after this transaction began.", get_rel_name(table)));
    }
    CacheInvalidateRelcacheByRelid(enlisted.oid());
    enlisted.put({definition.table, compiled.written_through, compiled.uses_definitions});
    CommandCounterIncrement();
    for (Oid table : tables) {
        pg::lock(pg::Lock::Feed, table, ShareLock);
        feed::fit_durability(table);
    }
}

void discharge(Oid table) {
    if (!enlisted.find({table}))
        return;
    CacheInvalidateRelcacheByRelid(enlisted.oid());
    enlisted.remove({table});
}

pg::Vector<Oid> written_through(const plan::Circuit &circuit) {
    pg::Vector<Oid> relations = circuit.relations.copy();
    for (const plan::Source &source : circuit.sources) {
        relations.append(source.tables);
        if (get_rel_relispartition(source.table))
            relations.append(pg::oids(get_partition_ancestors(source.table)));
    }
    relations.sort_distinct();
    return relations;
}

pg::Vector<Oid> immediate_readers(bool (*is_wanted)(Oid relation)) {
    load_roster();
    pg::Vector<Oid> tables;
    for (const Reading &reading : roster.readings)
        if (is_wanted(reading.relation))
            tables.push_back(reading.table);
    tables.sort_distinct();
    return tables;
}

pg::Vector<Oid> immediate_readers(Oid relation) {
    load_roster();
    pg::Vector<Oid> tables;
    for (const Reading &reading : readings_of(relation))
        if (reading.table != relation)
            tables.push_back(reading.table);
    return tables;
}

pg::Vector<Oid> immediate_users_of_definitions() {
    load_roster();
    pg::Vector<Oid> tables = roster.users_of_definitions.copy();
    tables.sort_distinct();
    return tables;
}

bool is_amid_write(Oid relation) {
    if (!feed::may_be_amid_write())
        return false;
    load_roster();
    std::span<Reading> readings = readings_of(relation);
    for (Oid table : readings.empty() ? pg::Vector<Oid>() : readings[0].circle->stream_tables)
        for (const feed::Subscription &subscription : feed::subscriptions_of(table))
            if (feed::has_uncaptured_rows(subscription.source))
                return true;
    return false;
}

bool take_turn(Oid relation) {
    load_roster();
    if (static bool has_warned = false; roster.is_of_other_version && !has_warned && feed::find_source(relation)) {
        has_warned = true;
        pg::report_other_version(WARNING);
    }
    std::span<Reading> readings = readings_of(relation);
    if (std::ranges::all_of(readings, [&](const Reading &reading) { return reading.table == relation; }))
        return false;
    lock_circle(*readings[0].circle);
    return true;
}

} // namespace trickle::table
