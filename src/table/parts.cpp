#include "table/parts.hpp"

#include "core/hash.hpp"
#include "feed/capture.hpp"
#include "feed/setup.hpp"
#include "plan/family.hpp"

extern "C" {
#include "optimizer/plancat.h"
}

namespace trickle::table {

namespace {

const plan::Source &source_of(const plan::Circuit &circuit, const Part &part) {
    return circuit.sources[static_cast<int>(part.source)];
}

/// Empty if the table is gone.
std::optional<Part> describe(const plan::Circuit &circuit, int64 source, Oid oid) {
    Relation table = try_table_open(oid, AccessShareLock);
    if (table == nullptr)
        return std::nullopt;
    Part part{source, oid, pg::file_number(table), 0};
    table_close(table, NoLock);
    std::optional<pg::Vector<int>> columns = plan::columns_in(source_of(circuit, part), oid);
    if (uint64 stamp = columns ? feed::capture_stamp(oid) : 0; stamp != 0) {
        core::Digest digest;
        digest.add(stamp);
        for (int column : *columns)
            digest.add(column);
        part.capture = digest.value();
    }
    return part;
}

} // namespace

Parts parts_of(const plan::Circuit &circuit) {
    Parts parts;
    for (int source = 0; source < circuit.sources.size(); source++)
        for (Oid table : circuit.sources[source].tables)
            parts.push_back(describe(circuit, source, table).value_or(Part{source, table, InvalidOid, 0}));
    return parts;
}

bool has_same_tables(const plan::Circuit &circuit) {
    return std::ranges::all_of(circuit.sources, [](const plan::Source &source) {
        return !source.with_children || std::ranges::equal(source.tables, plan::tables_of(source.table, true));
    });
}

const Part *find_part(const Parts &parts, const Part &wanted) {
    auto place = [](const Part &part) { return std::pair(part.source, part.table); };
    const Part *found = std::ranges::lower_bound(parts, place(wanted), {}, place);
    return found != parts.end() && place(*found) == place(wanted) ? found : nullptr;
}

PartChanges::PartChanges(const plan::Circuit &circuit, const Parts &before, const Parts &now,
                         const core::Frontier &from, const core::Frontier &to)
    : circuit_(circuit) {
    for (int i = 0; i < circuit.sources.size(); i++)
        changes_.push_back({});
    for (const Part &part : now) {
        const Part *old = find_part(before, part);
        add(part, old ? std::optional(feed::Reader(part.table, from, to)) : std::nullopt, old ? 0 : 1);
        if (old && old->file != part.file)
            obstacle_ = "a source was truncated or rewritten";
    }
    for (const Part &old : before) {
        if (find_part(now, old))
            continue;
        if (describe(circuit, old.source, old.table) != old) {
            obstacle_ = "a partition or child was dropped, or altered after it had left";
            continue;
        }
        feed::require_captured(old.table);
        add(old, feed::Reader(old.table, from, to), -1);
    }
}

void PartChanges::add(const Part &part, std::optional<feed::Reader> reader, int contents_weight) {
    if (reader && reader->backlog().changes == 0)
        reader.reset();
    if (!reader && contents_weight == 0)
        return;
    any_moved_ |= contents_weight != 0;
    count_ += (reader ? reader->backlog().changes : 0) +
              (contents_weight != 0 ? static_cast<int64>(estimated_rows(part.table)) : 0);
    changes_[static_cast<int>(part.source)].push_back(
        {part.table, plan::columns_in(source_of(circuit_, part), part.table).value_or(pg::Vector<int>()), reader,
         contents_weight});
}

const char *PartChanges::load(engine::Run &run) const {
    for (int source = 0; source < changes_.size(); source++)
        if (const char *problem =
                changes_[source].empty() ? nullptr : run.read_changes(source, changes_[source].span()))
            return problem;
    return nullptr;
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
