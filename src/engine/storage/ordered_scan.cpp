#include "engine/storage/ordered_scan.hpp"

#include "engine/storage/key_hash.hpp"
#include "engine/storage/locator.hpp"
#include "pg/session/roles.hpp"
#include "pg/values/values.hpp"
#include "plan/stages/block.hpp"
#include "plan/stages/types.hpp"
#include "pg/catalog/catalog.hpp"
#include "pg/ddl/ddl.hpp"

extern "C" {
#include "catalog/index.h"
}

namespace trickle::engine {

namespace {

const char *index_name(Oid table, const char *kind) {
    return psprintf("%s_%s", get_rel_name(table), kind);
}

pg::Vector<int> first_columns(const plan::Stage &stage, int count) {
    pg::Vector<int> columns;
    for (const SortGroupClause *clause : pg::each<SortGroupClause>(stage.ordering.clauses).first(count))
        columns.push_back(plan::column_of(clause));
    return columns;
}

bool may_be_long(const plan::Stage &stage) {
    int64 bytes = 0;
    for (int column : first_columns(stage, list_length(stage.ordering.clauses)))
        bytes += plan::max_bytes_of(stage.columns[column]);
    return bytes > plan::max_key_bytes;
}

} // namespace

bool finds_partition(const plan::Stage &stage, const Bitmapset *columns) {
    return stage.ordering.keys > 0 && !may_be_long(stage) &&
           std::ranges::all_of(first_columns(stage, stage.ordering.keys),
                               [&](int column) { return bms_is_member(column + 1, columns); });
}

void create_named_index(Oid table, const char *kind, const char *definition) {
    pg::run_as_extension_owner([&] {
        pg::run_sql("CREATE INDEX %s ON %s %s", quote_identifier(index_name(table, kind)), pg::qualified_name(table),
                    definition);
    });
}

Oid named_index(Oid table, const char *kind) {
    return get_relname_relid(index_name(table, kind), get_rel_namespace(table));
}

const char *index_order(const pg::Vector<pg::ColumnType> &columns, List *clauses) {
    return pg::joined(pg::each<SortGroupClause>(clauses), [&](const SortGroupClause *clause) {
        Oid ascending = lookup_type_cache(columns[plan::column_of(clause)].type, TYPECACHE_LT_OPR)->lt_opr;
        return psprintf("c%u %s NULLS %s", clause->tleSortGroupRef, clause->sortop == ascending ? "ASC" : "DESC",
                        clause->nulls_first ? "FIRST" : "LAST");
    });
}

void create_ordered_index(const plan::Stage &stage, Oid table) {
    const plan::Ordering &ordering = stage.ordering;
    auto create = [&](const char *kind, const char *columns, const char *predicate) {
        create_named_index(table, kind, psprintf("(%s) %s", columns, predicate));
    };
    const char *order = index_order(stage.columns, ordering.clauses);
    if (!may_be_long(stage)) {
        create("order", order, "");
        return;
    }
    const char *is_short = psprintf("%s.is_short(%s)", pg::store_schema,
                                    column_list(table, first_columns(stage, list_length(ordering.clauses))));
    create("order", order, psprintf("WHERE %s", is_short));
    create("long",
           psprintf("%s.key_hash(true%s%s)", pg::store_schema, ordering.keys > 0 ? ", " : "",
                    column_list(table, first_columns(stage, ordering.keys))),
           psprintf("WHERE NOT %s", is_short));
}

bool has_ordered_index(const plan::Stage &stage, Oid table) {
    return OidIsValid(named_index(table, "order")) && (!may_be_long(stage) || OidIsValid(named_index(table, "long")));
}

OrderedScan::OrderedScan(const plan::Stage &stage, Relation table)
    : stage_(stage), table_(table), index_(index_open(named_index(RelationGetRelid(table), "order"), AccessShareLock)),
      order_(stage.columns.span(), stage.ordering.clauses), slot_(table_slot_create(table, nullptr)),
      place_(RowShape(stage.columns.span()).descriptor()), scans_(pg::make_array<IndexScanDesc>(order_.size() + 1)),
      tests_(pg::make_array<FmgrInfo>(std::size_t{BTMaxStrategyNumber} * order_.size())) {
    ranges_.push_back({});
    if (may_be_long(stage)) {
        long_index_ = index_open(named_index(RelationGetRelid(table), "long"), AccessShareLock);
        long_context_ = pg::make_context("trickle long rows");
        long_slot_ = table_slot_create(table, nullptr);
    }
}

/// Nulls are at one end of the column's order, and no comparison finds them.
void OrderedScan::add_ranges(int column, bool is_inclusive) {
    bool is_forward = ScanDirectionIsForward(direction_);
    bool nulls_follow = is_forward != static_cast<bool>(index_->rd_indoption[column] & INDOPTION_NULLS_FIRST);
    bool ascends = is_forward != static_cast<bool>(index_->rd_indoption[column] & INDOPTION_DESC);
    Range nulls = {column, InvalidStrategy, SK_ISNULL | SK_SEARCHNULL};
    if (Row(place_).nulls[index_->rd_index->indkey.values[column] - 1]) {
        if (!nulls_follow)
            ranges_.push_back({column, InvalidStrategy, SK_ISNULL | SK_SEARCHNOTNULL});
        if (is_inclusive)
            ranges_.push_back(nulls);
        return;
    }
    if (nulls_follow)
        ranges_.push_back(nulls);
    int strict = ascends ? BTGreaterStrategyNumber : BTLessStrategyNumber;
    int inclusive = ascends ? BTGreaterEqualStrategyNumber : BTLessEqualStrategyNumber;
    ranges_.push_back({column, static_cast<StrategyNumber>(is_inclusive ? inclusive : strict), 0});
}

void OrderedScan::seek(Row place, int count, ScanDirection direction, bool is_inclusive) {
    place_.hold(place);
    direction_ = direction;
    scan_ = nullptr;
    is_pending_ = false;
    ranges_.truncate(0);
    int keys = stage_.ordering.keys;
    for (int column = keys; column < count; column++)
        add_ranges(column, is_inclusive && column == count - 1);
    if (count == keys && is_inclusive)
        ranges_.push_back({keys, InvalidStrategy, 0});
    if (long_index_) {
        if (long_rows_)
            std::exchange(long_rows_, std::nullopt)->end();
        MemoryContextReset(long_context_);
        pg::in_context(long_context_, [&] { sort_long_rows(count, is_inclusive); });
    }
}

void OrderedScan::start_range(const Range &range) {
    ScanKeyData keys[INDEX_MAX_KEYS];
    int count = range.column + (range.strategy != InvalidStrategy || range.flags != 0);
    Row place = place_;
    for (int i = 0; i < count; i++) {
        int column = index_->rd_index->indkey.values[i] - 1;
        Range test = i == range.column     ? range
                     : place.nulls[column] ? Range{i, InvalidStrategy, SK_ISNULL | SK_SEARCHNULL}
                                           : Range{i, BTEqualStrategyNumber, 0};
        auto number = static_cast<AttrNumber>(i + 1);
        if (test.flags != 0) {
            ScanKeyEntryInitialize(&keys[i], test.flags, number, InvalidStrategy, InvalidOid, InvalidOid, InvalidOid,
                                   0);
            continue;
        }
        FmgrInfo *function = &tests_[i * BTMaxStrategyNumber + test.strategy - 1];
        if (Oid type = index_->rd_opcintype[i]; !OidIsValid(function->fn_oid))
            fmgr_info(
                get_opcode(get_opfamily_member(index_->rd_opfamily[i], type, type, static_cast<int16>(test.strategy))),
                function);
        ScanKeyEntryInitializeWithInfo(&keys[i], 0, number, test.strategy, InvalidOid, index_->rd_indcollation[i],
                                       function, place.values[column]);
    }
    if (scans_[count] == nullptr)
        scans_[count] = pg::begin_index_scan(table_, index_, GetActiveSnapshot(), count);
    scan_ = scans_[count];
    index_rescan(scan_, keys, count, nullptr, 0);
}

TupleTableSlot *OrderedScan::next_indexed() {
    CHECK_FOR_INTERRUPTS();
    // A scan allocates as it goes, and must keep that beyond the caller's row.
    return pg::in_context(slot_->tts_mcxt, [&]() -> TupleTableSlot * {
        while (scan_ == nullptr || !index_getnext_slot(scan_, direction_, slot_)) {
            scan_ = nullptr;
            if (ranges_.empty())
                return nullptr;
            start_range(ranges_.back());
            ranges_.truncate(ranges_.size() - 1);
        }
        return slot_;
    });
}

void OrderedScan::sort_long_rows(int count, bool is_inclusive) {
    pg::Vector<pg::ColumnType> types = {{BOOLOID}};
    RowBuffer keys(stage_.ordering.keys + 1);
    keys.set(0, BoolGetDatum(true));
    for (int column : first_columns(stage_, stage_.ordering.keys)) {
        keys.set(types.size(), Row(place_).values[column], Row(place_).nulls[column]);
        types.push_back({stage_.columns[column].type, -1, stage_.columns[column].collation});
    }
    RowShape(types.span()).normalize(keys, keys.values, keys.nulls);
    ScanKeyData key;
    ScanKeyInit(&key, 1, BTEqualStrategyNumber, F_INT8EQ, Int64GetDatum(KeyColumns(types.span(), {}).hash(keys)));
    IndexScanDesc scan = pg::begin_index_scan(table_, long_index_, GetActiveSnapshot(), 1);
    index_rescan(scan, &key, 1, nullptr, 0);

    int width = stage_.columns.size();
    RowBuffer addressed(width + 1);
    while (index_getnext_slot(scan, ForwardScanDirection, long_slot_)) {
        CHECK_FOR_INTERRUPTS();
        Row row = Row::of(long_slot_);
        if (order_.compare(row, place_, stage_.ordering.keys) != 0 ||
            order_.compare(row, place_, count) * direction_ < (is_inclusive ? 0 : 1))
            continue;
        List *clauses = stage_.ordering.clauses;
        if (!long_rows_)
            long_rows_.emplace(RowShape(stage_.columns.span()).descriptor(0, 1),
                               ScanDirectionIsForward(direction_) ? clauses : plan::reversed(clauses));
        row.copy_to(addressed.values, addressed.nulls, width);
        addressed.set(width, Int64GetDatum(address_of(long_slot_)));
        long_rows_->add(addressed);
    }
    index_endscan(scan);
    if (long_rows_)
        long_rows_->rewind();
}

TupleTableSlot *OrderedScan::next() {
    TupleTableSlot *indexed = std::exchange(is_pending_, false) ? slot_ : next_indexed();
    std::optional<Row> other = long_rows_ ? long_rows_->current() : std::nullopt;
    if (!other || (indexed && is_ahead(Row::of(indexed), *other)))
        return indexed;
    is_pending_ = indexed != nullptr;
    ItemPointerData position;
    itemptr_decode(&position, DatumGetInt64(other->values[stage_.columns.size()]));
    table_tuple_fetch_row_version(table_, &position, SnapshotAny, long_slot_);
    long_rows_->advance();
    return long_slot_;
}

void OrderedScan::end() {
    for (IndexScanDesc scan : std::span(scans_, order_.size() + 1))
        if (scan)
            index_endscan(scan);
    ExecDropSingleTupleTableSlot(slot_);
    index_close(index_, NoLock);
    if (long_rows_)
        long_rows_->end();
    if (long_index_) {
        ExecDropSingleTupleTableSlot(long_slot_);
        index_close(long_index_, NoLock);
    }
}

int64 address_of(const TupleTableSlot *stored) {
    return itemptr_encode(const_cast<ItemPointer>(&stored->tts_tid));
}

bool fetch_row(Relation table, int64 address, TupleTableSlot *slot) {
    ItemPointerData position;
    itemptr_decode(&position, address);
    return table_tuple_fetch_row_version(table, &position, SnapshotSelf, slot);
}

} // namespace trickle::engine
