#pragma once

#include "core/batch.hpp"
#include "pg/memory.hpp"

namespace trickle::feed {

/// What this backend captures of one table.
struct Layout {
    Oid source;
    bool is_current;
    /// Invalid if nothing subscribes to the table.
    Oid buffer;
    uint32 version;
    /// Differs between any two layouts that this backend has loaded.
    uint64 serial;
    std::span<core::Column> columns;
};

/// Valid until the next call for the same table.
const Layout &layout_of(Relation source);

} // namespace trickle::feed
