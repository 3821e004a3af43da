// The control schema, which has the relay's tables.
#pragma once

#include "pg/catalog/catalog.hpp"
#include "pg/catalog/sequence.hpp"

namespace trickle::relay {

Oid control_schema();

template <class Row>
using ControlTable = pg::Catalog<Row, control_schema>;

} // namespace trickle::relay
