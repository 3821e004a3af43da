// What a live query can read for any subscriber: its tables, those behind its views, those that any of their policies
// read, and those that its functions have been seen to read.
#pragma once

#include "live/definition/definition.hpp"
#include "plan/circuit.hpp"

namespace trickle::live {

struct Footprint {
    /// Those whose changes can be captured.
    pg::Vector<plan::Source> sources;
    /// Every table and view, partitions included.
    pg::Vector<Oid> relations;
    /// Names what can change the result with no captured write. Null if nothing can.
    const char *polled_for = nullptr;
    bool has_row_security = false;
    /// Those of the sources' tables on which the right to rows can depend.
    pg::Vector<Oid> guards;
    /// A table that the query or its views name, and whose changes its owner may not capture.
    Oid forbidden = InvalidOid;
};

/// It locks all that it finds.
Footprint footprint_of(const Definition &definition, std::span<const Oid> found_tables);

/// Changes with the privileges and policies of those tables, which no policy version covers. It takes no lock.
uint64 access_to(std::span<const Oid> found_tables);

/// The stored columns that the query, and the policies that have been applied to it, read of the table with this index.
/// Empty if they read a system column.
std::optional<Bitmapset *> columns_read(Query *owner, int index, const List *policies);

} // namespace trickle::live
