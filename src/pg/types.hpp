#pragma once

#include "pg/server.hpp"

namespace trickle::pg {

/// Whether a value of the type can hold one of `part`: as itself, or in a domain, an array, a range or a field.
bool contains_type(Oid type, Oid part);

} // namespace trickle::pg
