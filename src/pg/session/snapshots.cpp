#include "pg/session/snapshots.hpp"

#include "pg/catalog/catalog.hpp"
#include "pg/ddl/ddl.hpp"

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
    Oid file = class_of(table, nullptr).value_or(FormData_pg_class{}).relfilenode;
    bool is_seen = false, differs = false;
    // After DDL of its own, an old snapshot shows both its own version of the row and the one from before the rewrite.
    each_system_row(RelationRelationId, ClassOidIndexId, Anum_pg_class_oid, table, snapshot, [&](HeapTuple row) {
        is_seen = true;
        differs |= form_of<FormData_pg_class>(row).relfilenode != file;
    });
    return is_seen ? differs : OidIsValid(file);
}

bool children_changed_since(Oid table, Snapshot snapshot) {
    return !std::ranges::equal(children_of(table, snapshot), children_of(table, nullptr));
}

void snapshot_too_old(const char *detail) {
    ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg("could not serialize access to a stream table"),
            errdetail("%s", detail), errhint("Retry the transaction, or run it at READ COMMITTED."));
    pg_unreachable();
}

} // namespace trickle::pg
