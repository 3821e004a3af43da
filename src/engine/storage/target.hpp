#pragma once

#include "engine/delta.hpp"
#include "engine/storage/writer.hpp"

namespace trickle::engine {

/// Stands between a circuit and a stream table that is not just its last stage's rows in one heap: one that has
/// partitions, or rows that no longer follow the query.
class Target {
  public:
    /// Passes `sink` the table's rows that follow the query.
    virtual void scan(RowSink sink) const = 0;
    /// The part of a change of the query's rows that concerns those. It may release the change.
    virtual Delta *followed(Delta &change) const = 0;
    virtual RowCounts write(const Delta &change) const = 0;

  protected:
    ~Target() = default;
};

} // namespace trickle::engine
