// Joins by anything but equality: which index would lead from the other inputs of a block to the rows of one.
#pragma once

#include "plan/circuit.hpp"
#include "plan/stages/types.hpp"

namespace trickle::plan {

struct RangeUse {
    /// An expression of that input alone.
    Node *value;
    /// The operator, with the value on its left. Invalid for a function that only its own support can turn into one.
    Oid operation;
    /// A B-tree or GiST, if the type's default operator class serves. Else invalid.
    Oid method;

    /// Whether an arrangement can have that index. A B-tree cannot hold a long value, which a number hardly ever is.
    bool can_index_stage() const {
        return OidIsValid(method) && IsA(value, Var) &&
               (method != BTREE_AM_OID || exprType(value) == NUMERICOID ||
                max_bytes_of(pg::ColumnType::of(value)) <= max_key_bytes);
    }
};

/// The input is counted from 0. An input that an equality ties to it makes no such use.
pg::Vector<RangeUse> range_uses(const Block &block, int input);

/// Whether the table has an index that serves it.
bool is_served(const RangeUse &use, Oid table);

/// That of the type's default operator class. It may be invalid.
Oid gist_family(Oid type);

} // namespace trickle::plan
