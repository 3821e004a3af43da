// A source that is dropped while consumers go on can leave its rows in its buffer, as deletions. The buffer then
// outlives the table until they have read it.
#pragma once

#include "feed/source.hpp"

namespace trickle::feed {

/// What the server's catalogs said of the table.
struct Remains {
    Oid table;
    Oid file;
    uint64 capture_stamp;
    /// By column number, from 1. That of a dropped column is one that no other table has in use.
    pg::Vector<const char *> column_names;
};

/// For a table that is locked and about to be dropped. It does nothing if the rows would take too much of
/// trickle.max_retention, or if the capture is broken.
void leave_remains(Oid table);

std::optional<Remains> find_remains(Oid table, Snapshot snapshot = nullptr);
void remove_remains(Oid table);

} // namespace trickle::feed
