// A table together with its partitions or children.
#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

/// Whether the entry stands for other tables' rows too.
bool reads_children(const RangeTblEntry *entry);

/// Those that store rows, locked, in order of OID.
pg::Vector<Oid> tables_of(Oid table, bool with_children);

/// Where the source's columns are in one of its tables, present or past. Empty if one is missing or of another type.
std::optional<pg::Vector<int>> columns_in(const Source &source, Oid table);

} // namespace trickle::plan
