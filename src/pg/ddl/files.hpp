// Giving a table the rows and indexes of another by exchanging their files, which takes no longer for large ones.
#pragma once

#include "pg/memory.hpp"

namespace trickle::pg {

Vector<Oid> indexes_of(Oid table);

/// Gives `to` an index like this one of another table, with the current role's privileges.
void copy_index(Oid index, Oid to);

// For these the table is locked against all.

/// It fires no trigger.
void give_empty_files(Oid table);
/// For a table that has just got empty files, and the same columns as `from`, dropped ones too. An index that has no
/// twin there is built. `from` is dropped.
void take_files(Oid table, Oid from);

} // namespace trickle::pg
