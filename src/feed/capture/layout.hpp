#pragma once

#include "core/changes/batch.hpp"
#include "feed/source.hpp"
#include "pg/values/json_values.hpp"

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
    /// Then it names all the columns, and its changes are numbered.
    bool is_ordered;
    uint32 version;
    /// Differs between any two layouts that this backend has loaded.
    uint64 serial;
    std::span<core::Column> columns;
    /// For each of those with a negative number that is stored as jsonb. Null for the others, or if there is none.
    pg::JsonType **json_types;
    MemoryContext context;
};

/// Gives the layout the columns of an ordered source, or of a stream's snapshot. It allocates in the current context.
void describe_for_streams(Layout &layout, Relation table, const Bitmapset *omitted);

/// Valid until the next call for the same table.
const Layout &layout_of(Relation source);

/// Empties the server's catalog caches, and keeps the layouts.
void flush_server_caches();

} // namespace trickle::feed
