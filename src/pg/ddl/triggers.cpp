#include "pg/ddl/triggers.hpp"

#include "core/hash.hpp"
#include "pg/catalog/catalog.hpp"
#include "pg/ddl/ddl.hpp"

namespace trickle::pg {

namespace {

/// Calls `visit(catalog, tuple, trigger)`, in order of name.
template <class Visit>
void each_trigger(Oid table, const char *function, LOCKMODE mode, Snapshot snapshot, Visit visit) {
    Oid function_oid = find_function(store_schema, function, {});
    Relation catalog = table_open(TriggerRelationId, mode);
    ScanKeyData key;
    ScanKeyInit(&key, Anum_pg_trigger_tgrelid, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(table));
    SysScanDesc scan = systable_beginscan(catalog, TriggerRelidNameIndexId, true, snapshot, 1, &key);
    while (HeapTuple tuple = systable_getnext(scan))
        if (auto *trigger = reinterpret_cast<Form_pg_trigger>(GETSTRUCT(tuple));
            trigger->tgisinternal && trigger->tgfoid == function_oid)
            visit(catalog, tuple, *trigger);
    systable_endscan(scan);
    table_close(catalog, mode);
}

} // namespace

void create_trigger(Oid table, const char *function, int16 timing, int16 events, bool for_each_row, Node *condition,
                    uint64 stamp) {
    CreateTrigStmt *statement = makeNode(CreateTrigStmt);
    statement->trigname = psprintf("trickle_%s", function);
    if (stamp != 0)
        statement->trigname =
            psprintf("%s_" UINT64_FORMAT "_%u_", statement->trigname, stamp, GetCurrentTransactionId());
    statement->row = for_each_row;
    statement->timing = timing;
    statement->events = events;
    CreateTriggerFiringOn(statement, nullptr, table, InvalidOid, InvalidOid, InvalidOid,
                          find_function(store_schema, function, {}), InvalidOid, condition, true, false,
                          TRIGGER_FIRES_ALWAYS);
    CommandCounterIncrement();
}

void drop_triggers(Oid table, const char *function) {
    LockRelationOid(table, ShareRowExclusiveLock);
    each_trigger(table, function, RowExclusiveLock, nullptr,
                 [&](Relation catalog, HeapTuple tuple, const FormData_pg_trigger &trigger) {
                     deleteDependencyRecordsFor(TriggerRelationId, trigger.oid, false);
                     CatalogTupleDelete(catalog, &tuple->t_self);
                     CacheInvalidateRelcacheByRelid(table);
                 });
    CommandCounterIncrement();
}

uint64 trigger_stamp(Oid table, const char *function, int count, Snapshot snapshot) {
    core::Digest stamp;
    uint64 given = 0;
    bool are_all_given = true;
    each_trigger(table, function, AccessShareLock, snapshot,
                 [&](Relation, HeapTuple tuple, const FormData_pg_trigger &trigger) {
                     count -= trigger.tgenabled == TRIGGER_FIRES_ALWAYS;
                     stamp.add(trigger.oid);
                     TransactionId writer = HeapTupleHeaderGetRawXmin(tuple->t_data);
                     stamp.add(writer);
                     std::string_view name = NameStr(trigger.tgname);
                     are_all_given = are_all_given && name.find("__") != name.npos &&
                                     name.find(psprintf("_%u__", writer)) != name.npos;
                     if (are_all_given)
                         given = strtou64(name.data() + name.find_first_of("0123456789"), nullptr, 10);
                 });
    return count != 0 ? 0 : are_all_given ? given : stamp.value();
}

bool is_in_trigger() {
    return DatumGetInt32(OidFunctionCall0(F_PG_TRIGGER_DEPTH)) > 0;
}

} // namespace trickle::pg
