#include "pg/catalog.hpp"

namespace trickle::pg {

namespace {

Row row_of(std::initializer_list<NullableValue> values) {
    Row row(static_cast<int>(values.size()));
    int column = 0;
    for (const NullableValue &value : values)
        row.set(column++, value);
    return row;
}

/// Equality on the first columns of an index, numbered as in its table; the last is compared by `last_strategy`.
Vector<ScanKeyData> scan_keys(Relation index, Catalog::Key key, int16 last_strategy) {
    Vector<ScanKeyData> keys;
    for (Datum value : key) {
        int column = keys.size();
        int16 strategy = column + 1 == std::ssize(key) ? last_strategy : int16{BTEqualStrategyNumber};
        Oid type = index->rd_opcintype[column];
        Oid comparison = get_opcode(get_opfamily_member(index->rd_opfamily[column], type, type, strategy));
        ScanKeyInit(&keys.push_back({}), index->rd_index->indkey.values[column], strategy, comparison, value);
    }
    return keys;
}

} // namespace

Oid store_schema_oid() {
    return get_namespace_oid(store_schema, false);
}

Row::Row(int column_count) : values_(make_array<Datum>(column_count)), nulls_(make_array<bool>(column_count)) {}

Oid Catalog::relation(const char *name) const {
    Oid relation = get_relname_relid(name, schema_());
    if (!OidIsValid(relation))
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE),
                errmsg("relation \"%s.%s\" does not exist", get_namespace_name(schema_()), name),
                errhint("Reinstall the extension \"trickle\"."));
    return relation;
}

Oid Catalog::oid() const {
    return relation(table_);
}

template <class Visit>
void Catalog::scan(Key key, Snapshot snapshot, Match match, Visit visit) const {
    Relation table = table_open(oid(), AccessShareLock);
    Relation index = index_open(relation(index_ ? index_ : psprintf("%s_pkey", table_)), AccessShareLock);
    Vector<ScanKeyData> keys = scan_keys(index, key,
                                         match == Match::AtLeast  ? BTGreaterEqualStrategyNumber
                                         : match == Match::AtMost ? BTLessEqualStrategyNumber
                                                                  : BTEqualStrategyNumber);

    // Decoding finds the files that a table has now, but for its index those that it had then.
    bool by_index = !HistoricSnapshotActive();
    SysScanDesc scan = by_index ? systable_beginscan_ordered(table, index, snapshot, keys.size(), keys.begin())
                                : systable_beginscan(table, InvalidOid, false, snapshot, keys.size(), keys.begin());
    // An old transaction keeps every version of a row from being removed, and the newest tends to come last.
    ScanDirection direction =
        match == Match::One || match == Match::AtMost ? BackwardScanDirection : ForwardScanDirection;
    while (HeapTuple tuple = by_index ? systable_getnext_ordered(scan, direction) : systable_getnext(scan)) {
        visit(table, tuple);
        if (match != Match::All)
            break;
    }
    (by_index ? systable_endscan_ordered : systable_endscan)(scan);
    index_close(index, NoLock);
    table_close(table, NoLock);
}

Row::Row(HeapTuple tuple, TupleDesc columns) : Row(columns->natts) {
    position_ = tuple->t_self;
    tuple = HeapTupleHasExternal(tuple) ? toast_flatten_tuple(tuple, columns) : heap_copytuple(tuple);
    heap_deform_tuple(tuple, columns, values_, nulls_);
}

Vector<Row> Catalog::select(Key key, Snapshot snapshot) const {
    Vector<Row> rows;
    scan(key, snapshot, Match::All, [&](Relation table, HeapTuple tuple) {
        rows.push_back({tuple, RelationGetDescr(table)});
    });
    return rows;
}

std::optional<Row> Catalog::find(Key key, Snapshot snapshot) const {
    std::optional<Row> row;
    scan(key, snapshot, Match::One, [&](Relation table, HeapTuple tuple) { row = {tuple, RelationGetDescr(table)}; });
    return row;
}

std::optional<Row> Catalog::nearest(Key key, ScanDirection direction) const {
    std::optional<Row> row;
    scan(key, nullptr, direction == ForwardScanDirection ? Match::AtLeast : Match::AtMost,
         [&](Relation table, HeapTuple tuple) {
             row = {tuple, RelationGetDescr(table)};
         });
    return row;
}

int64 Catalog::count(Key key, Snapshot snapshot) const {
    int64 count = 0;
    scan(key, snapshot, Match::All, [&](Relation, HeapTuple) { count++; });
    return count;
}

void Catalog::write(const Row &row) const {
    Relation table = table_open(oid(), RowExclusiveLock);
    HeapTuple tuple = heap_form_tuple(RelationGetDescr(table), row.values_, row.nulls_);
    ItemPointerData position = row.position_;
    if (ItemPointerIsValid(&position))
        CatalogTupleUpdate(table, &position, tuple);
    else
        CatalogTupleInsert(table, tuple);
    table_close(table, NoLock);
    CommandCounterIncrement();
}

void Catalog::insert(std::initializer_list<NullableValue> values) const {
    write(row_of(values));
}

void Catalog::update(const Row &row) const {
    write(row);
}

void Catalog::put(Key key, std::initializer_list<NullableValue> values) const {
    Row row = row_of(values);
    if (std::optional<Row> old = find(key))
        row.position_ = old->position_;
    write(row);
}

void Catalog::remove(Key key) const {
    LockRelationOid(oid(), RowExclusiveLock);
    scan(key, nullptr, Match::All, [](Relation table, HeapTuple tuple) { CatalogTupleDelete(table, &tuple->t_self); });
    CommandCounterIncrement();
}

bool Catalog::try_lock(const Row &row, LockWaitPolicy waiting) const {
    Relation table = table_open(oid(), RowShareLock);
    HeapTupleData tuple = {.t_self = row.position_};
    Buffer page;
    TM_FailureData failure;
    TM_Result result =
        heap_lock_tuple(table, &tuple, GetCurrentCommandId(true), LockTupleExclusive, waiting, false, &page, &failure);
    ReleaseBuffer(page);
    table_close(table, NoLock);
    return result == TM_Ok;
}

std::optional<FormData_pg_class> class_of(Oid table, Snapshot snapshot) {
    std::optional<FormData_pg_class> found;
    each_system_row(RelationRelationId, ClassOidIndexId, Anum_pg_class_oid, table, snapshot,
                    [&](HeapTuple row) { memcpy(&found.emplace(), GETSTRUCT(row), CLASS_TUPLE_SIZE); });
    return found;
}

} // namespace trickle::pg
