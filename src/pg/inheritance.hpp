// Parents and children, as a snapshot shows them, with no lock on any. A null snapshot is now.
#pragma once

#include "pg/memory.hpp"

namespace trickle::pg {

Vector<Oid> parents_of(Oid relation);
/// At any distance.
Vector<Oid> ancestors_of(Oid relation);

/// In order of OID, without a partition that is being detached.
Vector<Oid> children_of(Oid relation, Snapshot snapshot);

} // namespace trickle::pg
