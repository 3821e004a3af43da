#include "pg/catalog/catalog.hpp"

namespace trickle::pg {

namespace {

/// Equality on the first columns of an index, numbered as in its table; the last is compared by `last_strategy`.
Vector<ScanKeyData> scan_keys(Relation index, std::span<const KeyPart> key, int16 last_strategy) {
    Vector<ScanKeyData> keys;
    for (const KeyPart &part : key) {
        int column = keys.size();
        int16 strategy = column + 1 == std::ssize(key) ? last_strategy : int16{BTEqualStrategyNumber};
        Oid type = index->rd_opcintype[column];
        Oid comparison = get_opcode(get_opfamily_member(index->rd_opfamily[column], type, type, strategy));
        ScanKeyInit(&keys.push_back({}), index->rd_index->indkey.values[column], strategy, comparison, part.value);
    }
    return keys;
}

} // namespace

Oid store_schema_oid() {
    return get_namespace_oid(store_schema, false);
}

Oid own_relation(const char *name, Oid schema) {
    Oid relation = get_relname_relid(name, schema);
    if (!OidIsValid(relation))
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE),
                errmsg("relation \"%s.%s\" does not exist", get_namespace_name(schema), name),
                errhint("Reinstall the extension \"trickle\"."));
    return relation;
}

Oid CatalogTable::relation(const char *name) const {
    return own_relation(name, schema_());
}

/// With no name, the primary key's.
Relation CatalogTable::open_index(const char *name) const {
    return index_open(relation(name ? name : psprintf("%s_pkey", name_)), AccessShareLock);
}

template <class Each>
void CatalogTable::scan(const char *index_name, std::span<const KeyPart> key, Snapshot snapshot, Match match,
                        Each each) const {
    Relation table = table_open(oid(), AccessShareLock), index = open_index(index_name);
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
        each(table, tuple);
        if (match != Match::All)
            break;
    }
    (by_index ? systable_endscan_ordered : systable_endscan)(scan);
    index_close(index, NoLock);
    table_close(table, NoLock);
}

void CatalogTable::read(Key key, Snapshot snapshot, Match match, Visit visit, void *argument) const {
    scan(index_, key, snapshot, match, [&](Relation table, HeapTuple tuple) {
        Columns row(table, tuple);
        visit(argument, row);
    });
}

int64 CatalogTable::count(Key key, Snapshot snapshot) const {
    int64 count = 0;
    scan(index_, key, snapshot, Match::All, [&](Relation, HeapTuple) { count++; });
    return count;
}

bool CatalogTable::has(Key key) const {
    bool is_found = false;
    scan(index_, key, nullptr, Match::One, [&](Relation, HeapTuple) { is_found = true; });
    return is_found;
}

void CatalogTable::write(bool replaces, Visit fill, void *argument) const {
    Relation table = table_open(oid(), RowExclusiveLock);
    Columns row(table, nullptr);
    fill(argument, row);
    row.require_all();
    ItemPointerData old = {};
    if (replaces) {
        Relation index = open_index(nullptr);
        Vector<KeyPart> key;
        for (AttrNumber number : std::span(+index->rd_index->indkey.values, index->rd_index->indnkeyatts))
            key.push_back(row.values_[number - 1]);
        index_close(index, NoLock);
        scan(nullptr, key, nullptr, Match::One, [&](Relation, HeapTuple tuple) { old = tuple->t_self; });
    }
    HeapTuple tuple = heap_form_tuple(RelationGetDescr(table), row.values_, row.nulls_);
    if (ItemPointerIsValid(&old))
        CatalogTupleUpdate(table, &old, tuple);
    else
        CatalogTupleInsert(table, tuple);
    table_close(table, NoLock);
    CommandCounterIncrement();
}

void CatalogTable::remove(Key key) const {
    LockRelationOid(oid(), RowExclusiveLock);
    scan(index_, key, nullptr, Match::All,
         [](Relation table, HeapTuple tuple) { CatalogTupleDelete(table, &tuple->t_self); });
    CommandCounterIncrement();
}

bool CatalogTable::try_lock(ItemPointerData place, LockWaitPolicy waiting) const {
    Relation table = table_open(oid(), RowShareLock);
    HeapTupleData tuple = {.t_self = place};
    Buffer page;
    TM_FailureData failure;
    TM_Result result =
        heap_lock_tuple(table, &tuple, GetCurrentCommandId(true), LockTupleExclusive, waiting, false, &page, &failure);
    ReleaseBuffer(page);
    table_close(table, NoLock);
    return result == TM_Ok;
}

const CatalogTable &CatalogTable::named(const char *name) {
    for (const CatalogTable *table = first_; table; table = table->next_)
        if (strcmp(table->name_, name) == 0)
            return *table;
    elog(ERROR, "table \"%s\" is not declared", name);
    pg_unreachable();
}

Vector<Oid> CatalogTable::check_all() {
    Vector<Oid> declared;
    for (const CatalogTable *each = first_; each; each = each->next_) {
        Relation table = table_open(declared.push_back(each->oid()), AccessShareLock);
        // As if reading a row of nulls.
        Columns row(table, nullptr);
        ItemPointerSet(&row.place_, 0, FirstOffsetNumber);
        each->list_(*each, row);
        row.require_all();
        table_close(table, NoLock);
    }
    return declared;
}

TRICKLE_SQL_FUNCTION(trickle_declared_tables) {
    return oid_array(CatalogTable::check_all());
}

std::optional<FormData_pg_attribute> latest_attribute(Oid table, AttrNumber number) {
    ScanKeyData keys[2];
    ScanKeyInit(&keys[0], Anum_pg_attribute_attrelid, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(table));
    ScanKeyInit(&keys[1], Anum_pg_attribute_attnum, BTEqualStrategyNumber, F_INT2EQ, Int16GetDatum(number));
    Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
    Relation catalog = table_open(AttributeRelationId, AccessShareLock);
    SysScanDesc scan = systable_beginscan(catalog, AttributeRelidNumIndexId, true, snapshot, 2, keys);
    std::optional<FormData_pg_attribute> found;
    if (HeapTuple row = systable_getnext(scan))
        memcpy(&found.emplace(), GETSTRUCT(row), ATTRIBUTE_FIXED_PART_SIZE);
    systable_endscan(scan);
    table_close(catalog, AccessShareLock);
    UnregisterSnapshot(snapshot);
    return found;
}

std::optional<FormData_pg_class> class_of(Oid table, Snapshot snapshot) {
    std::optional<FormData_pg_class> found;
    each_system_row(RelationRelationId, ClassOidIndexId, Anum_pg_class_oid, table, snapshot,
                    [&](HeapTuple row) { memcpy(&found.emplace(), GETSTRUCT(row), CLASS_TUPLE_SIZE); });
    return found;
}

} // namespace trickle::pg
