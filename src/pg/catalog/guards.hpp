// Keeps pg_read_all_data and pg_write_all_data, which pass over grants, out of the extension's tables. Each of those
// has row security with no policy, and no view of ours can be written through; src/last.sql sees to
// both.
#pragma once

#include "pg/server.hpp"

namespace trickle::pg {

/// Row security does not cover a table's TOAST table, so this has the executor refuse those.
void install_guards();

/// Whether the role has been granted SELECT on the relation. Being in pg_read_all_data does not count.
bool is_granted_select(Oid relation, Oid role = GetUserId());

} // namespace trickle::pg
