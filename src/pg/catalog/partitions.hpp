// Which partition a row belongs in.
#pragma once

#include "pg/values/values.hpp"

namespace trickle::pg {

struct NamedValue {
    const char *column;
    Datum value;
};

/// The table itself if it is not partitioned. InvalidOid if these values, none of which is null, do not lead to one.
/// It keeps no lock.
Oid leaf_for(Oid table, std::span<const NamedValue> values);

} // namespace trickle::pg
