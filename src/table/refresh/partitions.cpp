#include "table/refresh/partitions.hpp"

#include "core/hash.hpp"
#include "feed/capture/capture.hpp"
#include "feed/capture/remains.hpp"
#include "feed/capture/setup.hpp"
#include "plan/dependencies/relations.hpp"
#include "table/refresh/state.hpp"
#include "feed/buffers/writers.hpp"
#include "table/refresh/compiled.hpp"
#include "table/rollups/rollup.hpp"

extern "C" {
#include "catalog/partition.h"
#include "catalog/pg_inherits.h"
#include "optimizer/plancat.h"
}

namespace trickle::table {

namespace {

const plan::Source &source_of(const plan::Circuit &circuit, const Partition &partition) {
    return circuit.sources[static_cast<int>(partition.source)];
}

/// Where the source's columns are in the table, or were when it was dropped.
std::optional<pg::Vector<int>> positions_in(const plan::Source &source, Oid table) {
    std::optional<feed::Remains> remains = pg::exists(table) ? std::nullopt : feed::find_remains(table);
    if (!remains)
        return plan::columns_in(source, table);
    pg::Vector<int> columns = pg::members(source.columns);
    for (int &column : columns) {
        std::string_view name = get_attname(source.table, static_cast<AttrNumber>(column), false);
        column = static_cast<int>(std::ranges::find(remains->column_names, name) - remains->column_names.begin()) + 1;
    }
    return columns;
}

/// Empty if the table is gone, unless the active snapshot shows its remains.
std::optional<Partition> describe(const plan::Circuit &circuit, int64 source, Oid oid) {
    Partition partition{source, oid, InvalidOid, 0};
    uint64 stamp = 0;
    if (Relation table = try_table_open(oid, AccessShareLock)) {
        partition.file = pg::file_number(table);
        table_close(table, NoLock);
        stamp = feed::capture_stamp(oid);
    } else if (std::optional<feed::Remains> remains = feed::find_remains(oid, GetActiveSnapshot())) {
        partition.file = remains->file;
        stamp = remains->capture_stamp;
    } else {
        return std::nullopt;
    }
    if (std::optional<pg::Vector<int>> columns =
            stamp ? positions_in(source_of(circuit, partition), oid) : std::nullopt) {
        core::Digest digest;
        digest.add(stamp);
        for (int column : *columns)
            digest.add(column);
        partition.capture = digest.value();
    }
    return partition;
}

bool has_lasting_sibling(Oid table, const pg::Vector<Oid> &dropped) {
    for (const feed::Subscription &subscription : feed::subscriptions_to(table)) {
        if (subscription.ordered_since && get_rel_relispartition(table) &&
            !dropped.contains(llast_oid(get_partition_ancestors(table))))
            return true;
        if (std::optional<Departure> departure = find_departure(subscription.consumer, table);
            departure && !departure->feeds_live_rows)
            continue;
        Partitions partitions = stored_partitions(get_state(subscription.consumer));
        for (const Partition &partition : partitions)
            if (partition.table == table && std::ranges::any_of(partitions, [&](const Partition &other) {
                    return other.source == partition.source && !dropped.contains(other.table);
                }))
                return true;
    }
    return false;
}

} // namespace

Partitions partitions_of(const plan::Circuit &circuit, int first_source) {
    Partitions partitions;
    for (int source = first_source; source < circuit.sources.size(); source++)
        for (Oid table : circuit.sources[source].tables)
            partitions.push_back(describe(circuit, source, table).value_or(Partition{source, table, InvalidOid, 0}));
    return partitions;
}

uint64 digest_of(const Partitions &partitions) {
    return core::hash_bytes({reinterpret_cast<const char *>(partitions.begin()), partitions.span().size_bytes()}, 0) |
           1;
}

bool has_same_tables(const plan::Circuit &circuit) {
    return std::ranges::all_of(circuit.sources, [](const plan::Source &source) {
        return !source.with_children || std::ranges::equal(source.tables, plan::tables_of(source.table, true));
    });
}

const Partition *find_partition(const Partitions &partitions, const Partition &wanted) {
    auto place = [](const Partition &partition) { return std::pair(partition.source, partition.table); };
    const Partition *found = std::ranges::lower_bound(partitions, place(wanted), {}, place);
    return found != partitions.end() && place(*found) == place(wanted) ? found : nullptr;
}

PartitionChanges::PartitionChanges(const Compiled &compiled, const State &state, const core::Frontier &from,
                                   const core::Frontier &to, int64 max_changes)
    : circuit_(compiled.circuit()) {
    for (int i = 0; i < circuit_.sources.size(); i++)
        changes_.push_back({});
    bool are_same = compiled.has_partitions_of(state);
    Partitions now = compiled.partitions, before = are_same ? now : stored_partitions(state);
    feed::ConsumerId routed = compiled.routed_consumer();
    // That has the decoder write its batches, without which a source would look quiet.
    bool is_drained = std::ranges::all_of(compiled.decoded, [&](Oid table) { return feed::is_drained(table, to); });
    for (const Partition &partition : now) {
        if (are_same && is_drained && feed::is_quiet_since(partition.table, from) &&
            feed::is_unaltered_since(partition.table, from))
            continue;
        const Partition *old = find_partition(before, partition);
        add(partition, old ? std::optional(feed::Reader(partition.table, from, to, routed, max_changes)) : std::nullopt,
            old ? 0 : 1);
        if (old && old->file != partition.file)
            obstacle_ = "a source was truncated or rewritten";
        if (old && feed::may_hide_truncate(partition.table))
            obstacle_ = "a source is new in this transaction, and the WAL does not show its changes yet";
    }
    for (const Partition &old : are_same ? Partitions() : before) {
        if (find_partition(now, old))
            continue;
        if (compiled.horizon && find_departure(state.table, old.table).value_or(Departure{}).is_released) {
            any_moved_ = true;
            continue;
        }
        if (describe(circuit_, old.source, old.table) != old) {
            obstacle_ = "a partition or child was dropped without its rows being kept, or altered after it had left";
            continue;
        }
        feed::require_captured(old.table);
        any_moved_ = true;
        add(old, feed::Reader(old.table, from, to, routed), pg::exists(old.table) ? -1 : 0);
    }
}

void PartitionChanges::add(const Partition &partition, std::optional<feed::Reader> reader, int contents_weight) {
    if (reader && reader->backlog().changes == 0)
        reader.reset();
    if (!reader && contents_weight == 0)
        return;
    any_moved_ |= contents_weight != 0;
    int64 count = (reader ? reader->backlog().changes : 0) +
                  (contents_weight != 0 ? static_cast<int64>(estimated_rows(partition.table)) : 0);
    count_ += source_of(circuit_, partition).is_shared ? 0 : count;
    Oid table = source_of(circuit_, partition).table;
    (counts_.empty() || counts_.back().table != table ? counts_.push_back({table, 0}) : counts_.back()).rows += count;
    changes_[static_cast<int>(partition.source)].push_back(
        {partition.table, positions_in(source_of(circuit_, partition), partition.table).value_or(pg::Vector<int>()),
         reader, contents_weight});
}

pg::Vector<PartitionChanges::Read> PartitionChanges::read() const {
    pg::Vector<Read> all;
    for (const pg::Vector<engine::TableChanges> &tables : changes_)
        for (const engine::TableChanges &changes : tables)
            if (changes.captured)
                all.push_back({changes.table, changes.captured->backlog().bytes});
    return all;
}

const char *PartitionChanges::load(engine::Run &run) const {
    for (int source = 0; source < changes_.size(); source++)
        if (const char *problem = changes_[source].empty() || !circuit_.sources[source].is_read
                                      ? nullptr
                                      : run.read_changes(source, changes_[source].span()))
            return problem;
    return nullptr;
}

void keep_rows_of_partitions(std::span<const Oid> named) {
    pg::Vector<Oid> dropped;
    for (Oid table : named)
        dropped.append(pg::oids(find_all_inheritors(table, NoLock, nullptr)));
    auto is_kept = [&](Oid table) { return has_lasting_sibling(table, dropped); };
    if (std::ranges::none_of(dropped, is_kept))
        return;
    // The locks of the command itself, in its order.
    for (Oid table : named) {
        if (get_rel_relispartition(table))
            LockRelationOid(get_partition_parent(table, true), AccessExclusiveLock);
        LockRelationOid(table, AccessExclusiveLock);
        for (Oid member : pg::oids(find_all_inheritors(table, AccessExclusiveLock, nullptr)))
            if (pg::exists(member) && is_kept(member))
                feed::leave_remains(member);
    }
}

double estimated_rows(Oid oid) {
    Relation table = table_open(oid, AccessShareLock);
    BlockNumber pages;
    double rows = 0, visible_share;
    // The planner takes a table that was never vacuumed for ten pages at least.
    if (RelationGetNumberOfBlocks(table) > 0)
        estimate_rel_size(table, nullptr, &pages, &rows, &visible_share);
    table_close(table, NoLock);
    return rows;
}

} // namespace trickle::table
