// The control schema, which has the relay's tables.
#pragma once

#include "pg/catalog/catalog.hpp"
#include "pg/catalog/sequence.hpp"

namespace trickle::relay {

Oid control_schema();

template <class Row>
using ControlTable = pg::Catalog<Row, control_schema>;

/// Until the transaction ends, nobody else creates an object of this name within `parent`.
void lock_name(Oid parent, const char *name);

} // namespace trickle::relay
