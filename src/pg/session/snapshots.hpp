#pragma once

#include "pg/server.hpp"

namespace trickle::pg {

/// Widens a transaction id that is in use now.
uint64 full_xid(TransactionId xid);

/// Pushes the snapshot that a new statement would get.
void push_statement_snapshot();

/// Lets the active snapshot see all that this transaction has written so far.
void see_own_writes();

/// Whether the table has got new files since the snapshot, which then shows it as empty.
bool was_rewritten_since(Oid table, Snapshot snapshot);

/// Whether it has other partitions or children than the snapshot shows. Queries read the present ones.
bool children_changed_since(Oid table, Snapshot snapshot);

/// Raises SQLSTATE 40001. `detail` says what happened after the transaction's snapshot.
[[noreturn]] void snapshot_too_old(const char *detail);

} // namespace trickle::pg
