// Which columns tell a table's rows apart. A key that two rows could share would let one's deletion take the other.
#pragma once

#include "relay/schemas/shape.hpp"

namespace trickle::sync {

struct Key {
    /// Indexes of the table's columns. With none, it has at most one row.
    pg::Vector<int> columns = {};
    /// Null is then a value like any other.
    bool may_be_null = false;
    /// The oldest constraint or index that holds to it now, if any does.
    Oid unique_index = InvalidOid;
};

/// The primary key or replica identity, or else what a stream table's query proves.
std::optional<Key> default_key(const relay::Table &table);
/// Raises unless that key or a unique index is among the columns.
Key named_key(const relay::Table &table, const pg::Vector<const char *> &names);

} // namespace trickle::sync
