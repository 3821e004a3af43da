#include "pg/snapshots.hpp"

#include "pg/memory.hpp"

extern "C" {
#include "catalog/pg_inherits.h"
}

namespace trickle::pg {

uint64 full_xid(TransactionId xid) {
    FullTransactionId next = ReadNextFullTransactionId();
    return U64FromFullTransactionId(next) + static_cast<int32>(xid - XidFromFullTransactionId(next));
}

void push_statement_snapshot() {
    CommandCounterIncrement();
    PushCopiedSnapshot(GetTransactionSnapshot());
    UpdateActiveSnapshotCommandId();
}

void see_own_writes() {
    CommandCounterIncrement();
    UpdateActiveSnapshotCommandId();
}

bool was_rewritten_since(Oid table, Snapshot snapshot) {
    Relation catalog = table_open(RelationRelationId, AccessShareLock);
    ScanKeyData key;
    ScanKeyInit(&key, Anum_pg_class_oid, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(table));
    auto file_at = [&](Snapshot when) {
        SysScanDesc scan = systable_beginscan(catalog, ClassOidIndexId, true, when, 1, &key);
        HeapTuple tuple = systable_getnext(scan);
        Oid file = tuple ? reinterpret_cast<Form_pg_class>(GETSTRUCT(tuple))->relfilenode : InvalidOid;
        systable_endscan(scan);
        return file;
    };
    bool differs = file_at(snapshot) != file_at(nullptr);
    table_close(catalog, AccessShareLock);
    return differs;
}

bool children_changed_since(Oid table, Snapshot snapshot) {
    Relation catalog = table_open(InheritsRelationId, AccessShareLock);
    auto children_at = [&](Snapshot when) {
        ScanKeyData key;
        ScanKeyInit(&key, Anum_pg_inherits_inhparent, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(table));
        SysScanDesc scan = systable_beginscan(catalog, InheritsParentIndexId, true, when, 1, &key);
        Vector<Oid> children;
        while (HeapTuple tuple = systable_getnext(scan))
            if (auto *child = reinterpret_cast<Form_pg_inherits>(GETSTRUCT(tuple)); !child->inhdetachpending)
                children.push_back(child->inhrelid);
        systable_endscan(scan);
        std::ranges::sort(children);
        return children;
    };
    bool differs = !std::ranges::equal(children_at(snapshot), children_at(nullptr));
    table_close(catalog, AccessShareLock);
    return differs;
}

void snapshot_too_old(const char *detail) {
    ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg("could not serialize access to a stream table"),
            errdetail("%s", detail), errhint("Retry the transaction, or run it at READ COMMITTED."));
    pg_unreachable();
}

} // namespace trickle::pg
