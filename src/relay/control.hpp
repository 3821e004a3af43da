// The control schema, which has the relay's tables.
#pragma once

#include "pg/catalog.hpp"

namespace trickle::relay {

Oid control_schema();

constexpr pg::Catalog control(const char *table, const char *index = nullptr) {
    return pg::Catalog(table, index, control_schema);
}

/// Greater than `previous`. It follows the clock, so that a server which has lost its latest commits, as in a failover
/// or a restore, does not give out a number again.
int64 next_token(int64 previous);

/// Until the transaction ends, nobody else creates an object of this name within `parent`.
void lock_name(Oid parent, const char *name);

} // namespace trickle::relay
