// What depends on an object, as pg_depend has it.
#pragma once

#include "pg/memory.hpp"

namespace trickle::pg {

/// Those in this catalog, or with InvalidOid in any, in order of OID. A relation without a column stands for all.
Vector<Oid> dependants_of(ObjectAddress object, Oid catalog);

/// The other relations that have a rule which uses it, or that column of it. With a name, only such rules count.
Vector<Oid> readers_of(Oid relation, const char *rule = nullptr, AttrNumber column = 0);

/// Whether it is `base`, or reads that through any number of rules.
bool is_built_on(Oid relation, Oid base);

} // namespace trickle::pg
