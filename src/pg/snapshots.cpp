#include "pg/snapshots.hpp"

#include "pg/catalog.hpp"
#include "pg/inheritance.hpp"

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
    auto file_at = [&](Snapshot when) { return class_of(table, when).value_or(FormData_pg_class{}).relfilenode; };
    return file_at(snapshot) != file_at(nullptr);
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
