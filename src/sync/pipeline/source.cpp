#include "sync/pipeline/source.hpp"

#include "engine/storage/locator.hpp"
#include "pg/catalog/partitions.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"

extern "C" {
#include "storage/bufmgr.h"
}

namespace trickle::sync {

namespace {

/// A piece ends with the block in which it reaches one of these.
constexpr int piece_rows = 10'000;
constexpr Size piece_bytes = Size{16} << 20;
constexpr int64 piece_blocks = 4096;

} // namespace

bool SourceReader::add(const relay::Leaf &leaf, TupleTableSlot *slot) {
    MemoryContextReset(row_context_);
    return pg::in_context(row_context_, [&] {
        for (int i = 0; i < table_.columns.size(); i++)
            row_[i].value = slot_getattr(slot, leaf.columns[i], &row_[i].is_null);
        TextStore store;
        TrickleRecord record{.operation = TRICKLE_INSERT, .target = entry_.target};
        bool is_wanted = false;
        ErrorData *error = pg::attempt_on_data([&] { is_wanted = entry_.mapping->map(record, row_, store); });
        bytes_ += store.size();
        if (error && record.id.data)
            return ledger_.add_unmappable(record), true;
        if (is_wanted)
            ledger_.add(Ledger::source, record, keeps_rows_);
        return is_wanted;
    });
}

template <class Visit>
void SourceReader::scan(const relay::Leaf &leaf, std::optional<std::pair<int64, int64>> blocks, Visit goes_on) {
    Relation relation = table_open(leaf.table, AccessShareLock);
    TupleTableSlot *slot = table_slot_create(relation, nullptr);
    ItemPointerData first, last;
    if (blocks) {
        ItemPointerSet(&first, blocks->first, FirstOffsetNumber);
        ItemPointerSet(&last, blocks->second, MaxOffsetNumber);
    }
    TableScanDesc rows = blocks ? table_beginscan_tidrange(relation, GetActiveSnapshot(), &first, &last)
                                : table_beginscan(relation, GetActiveSnapshot(), 0, nullptr);
    auto *next = blocks ? table_scan_getnextslot_tidrange : table_scan_getnextslot;
    while (next(rows, ForwardScanDirection, slot) && goes_on(slot))
        CHECK_FOR_INTERRUPTS();
    table_endscan(rows);
    ExecDropSingleTupleTableSlot(slot);
    table_close(relation, AccessShareLock);
}

void SourceReader::read_all() {
    for (const relay::Leaf &leaf : table_.leaves)
        scan(leaf, {}, [&](TupleTableSlot *slot) { return add(leaf, slot), true; });
}

pg::Vector<TrickleRecord> SourceReader::read_piece(TableProgress &progress) {
    pg::Vector<TrickleRecord> keys;
    TextStore store;
    int64 blocks_left = piece_blocks;
    pg::Vector<relay::Leaf> leaves = table_.leaves.copy();
    leaves.keep_if([&](const relay::Leaf &leaf) { return leaf.table >= progress.leaf; });
    std::ranges::sort(leaves, {}, &relay::Leaf::table);
    for (const relay::Leaf &leaf : leaves) {
        Relation relation = table_open(leaf.table, AccessShareLock);
        // A table of another access method may have no blocks to go by.
        bool has_blocks = relation->rd_tableam->scan_getnextslot_tidrange != nullptr;
        int64 end = has_blocks ? RelationGetNumberOfBlocks(relation) : 0;
        Oid file = relation->rd_rel->relfilenode;
        table_close(relation, AccessShareLock);
        bool is_begun = std::exchange(progress.leaf, leaf.table) == leaf.table;
        if (std::exchange(progress.file, file) != file && is_begun)
            return progress = {}, keys;
        int64 first = is_begun ? progress.block : 0, current = -1;
        progress.block = std::min(first + blocks_left, end);
        auto take = [&](TupleTableSlot *slot) {
            int64 block = ItemPointerGetBlockNumberNoCheck(&slot->tts_tid);
            if (std::exchange(current, block) != block && has_blocks &&
                (keys.size() >= piece_rows || bytes_ >= piece_bytes))
                return progress.block = block, false;
            if (add(leaf, slot)) {
                TrickleRecord &key = keys.push_back({.operation = TRICKLE_DELETE, .target = entry_.target});
                pg::in_context(row_context_, [&] { entry_.mapping->add_key(key, row_, store); });
            }
            return true;
        };
        if (!has_blocks)
            scan(leaf, {}, take);
        else if (first < progress.block)
            scan(leaf, std::pair(first, progress.block - 1), take);
        if (progress.block < end)
            return keys;
        blocks_left -= std::max<int64>(end - first, 0);
    }
    progress.cursor = "";
    return keys;
}

/// An index of one leaf, on the key or on a part of it.
struct SourceReader::Probe {
    Relation relation;
    engine::Locator locator;
    /// For each of the key's columns, its place among the leaf's.
    pg::Vector<int> places;
    engine::RowShape *shape;
    engine::Lookup *lookup;
};

/// Its lookup is null if there is no such index.
SourceReader::Probe *SourceReader::open_probe(const relay::Leaf &leaf) const {
    auto *probe = pg::make<Probe>();
    probe->relation = table_open(leaf.table, AccessShareLock);
    pg::Vector<Form_pg_attribute> columns = pg::live_columns(probe->relation);
    for (int column : entry_.mapping->key())
        probe->places.push_back(static_cast<int>(
            std::ranges::find(columns, leaf.columns[column], &FormData_pg_attribute::attnum) - columns.begin()));
    pg::peek([&] {
        probe->locator = engine::find_locator(leaf.table, probe->places).value_or(engine::Locator{});
        for (const engine::Locator &unique : engine::unique_keys(probe->relation))
            if (!OidIsValid(probe->locator.index) &&
                std::ranges::all_of(unique.columns, [&](int place) { return probe->places.contains(place); }))
                probe->locator = unique;
    });
    pg::Vector<pg::ColumnType> types;
    for (Form_pg_attribute column : columns)
        types.push_back({column->atttypid, column->atttypmod, column->attcollation});
    probe->shape = pg::make<engine::RowShape>(types.span());
    if (OidIsValid(probe->locator.index))
        probe->lookup = pg::make<engine::Lookup>(probe->locator, probe->relation);
    return probe;
}

bool SourceReader::read_rows_with(const relay::Cell *key, const relay::Leaf &leaf, const Probe &probe) {
    engine::RowBuffer row(probe.shape->size());
    for (int i = 0; int column : entry_.mapping->target().key)
        row.set(probe.places[i++], key[column].value, key[column].is_null);
    const engine::Locator &locator = probe.locator;
    if (!probe.lookup ||
        (!locator.is_hashed && std::ranges::any_of(locator.columns, [&](int place) { return row.nulls[place]; })))
        return false;
    probe.lookup->start(row, locator.is_hashed ? probe.shape->hash(row, locator.columns.span()) : 0);
    while (TupleTableSlot *slot = probe.lookup->next())
        add(leaf, slot);
    return true;
}

bool SourceReader::read_rows_with(std::span<const std::string_view> ids) {
    auto **probes = pg::make_array<Probe *>(table_.leaves.size());
    MemoryContext context = CurrentMemoryContext, key_context = pg::make_context("trickle key");
    auto read = [&](std::string_view id) {
        const relay::Cell *key = entry_.mapping->renderer().parse_id(id);
        if (key == nullptr)
            return !IdWriter::is_hash(id);
        pg::Vector<pg::NamedValue> values;
        for (int i = 0; int column : entry_.mapping->target().key)
            if (const char *name = table_.columns[entry_.mapping->key()[i++]].name; !key[column].is_null)
                values.push_back({name, key[column].value});
        const relay::Leaf *only = table_.find_leaf(pg::leaf_for(table_.root, values.span()));
        return std::ranges::all_of(only ? std::span(only, 1) : table_.leaves.span(), [&](const relay::Leaf &leaf) {
            Probe *&probe = probes[&leaf - table_.leaves.begin()];
            probe = probe ? probe : pg::in_context(context, [&] { return open_probe(leaf); });
            return read_rows_with(key, leaf, *probe);
        });
    };
    bool has_read = std::ranges::all_of(ids, [&](std::string_view id) {
        MemoryContextReset(key_context);
        return pg::in_context(key_context, [&] { return read(id); });
    });
    for (const Probe *probe : std::span(probes, table_.leaves.size())) {
        if (probe && probe->lookup) {
            probe->lookup->end();
            UnlockRelationOid(probe->locator.index, AccessShareLock);
        }
        if (probe)
            table_close(probe->relation, AccessShareLock);
    }
    return has_read;
}

} // namespace trickle::sync
