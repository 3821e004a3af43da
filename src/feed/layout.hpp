#pragma once

#include "core/batch.hpp"
#include "feed/source.hpp"

namespace trickle::feed {

/// What this backend captures of one table.
struct Layout {
    Oid source;
    bool is_current;
    Method method;
    /// The buffer's first segment, which is another whenever the capture is made anew.
    Oid buffer;
    /// Where its batches go. Invalid if nothing subscribes to the table.
    Oid segment;
    /// Then it has all the columns, and its changes are numbered.
    bool is_ordered;
    uint32 version;
    /// Differs between any two layouts that this backend has loaded.
    uint64 serial;
    std::span<core::Column> columns;
};

/// Valid until the next call for the same table.
const Layout &layout_of(Relation source);

/// Empties the server's catalog caches, and keeps the layouts.
void flush_server_caches();

} // namespace trickle::feed
