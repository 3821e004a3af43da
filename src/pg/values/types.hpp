#pragma once

#include "pg/server.hpp"

namespace trickle::pg {

/// Whether a value of the type can hold one of `part`: as itself, or in a domain, an array, a range or a field.
bool contains_type(Oid type, Oid part);

/// By the type's input function, without a domain's own checks. Those of domains within it run as the type's owner.
Datum parse_value(const char *text, Oid type);

} // namespace trickle::pg
