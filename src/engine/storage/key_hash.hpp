#pragma once

#include "engine/rows.hpp"

namespace trickle::engine {

/// The first columns of rows, compared as GROUP BY compares them.
class KeyColumns {
  public:
    /// Without `clauses`, by each type's own equality, and only hash() may be called.
    KeyColumns(std::span<const pg::ColumnType> types, std::span<SortGroupClause *const> clauses);

    int size() const { return keys_.size(); }
    /// The same for keys that are equal, whatever they look like.
    int64 hash(Row keys) const;
    bool same(Row a, Row b) const;

  private:
    struct Key {
        FmgrInfo equal;
        /// Null if the type has no hash function.
        FmgrInfo *hash;
        bool can_hash_image;
    };

    RowShape shape_;
    pg::Vector<Key> keys_;
};

} // namespace trickle::engine
