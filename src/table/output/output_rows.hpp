// The rows of output batches. They are packed in chunks, as the feed's are, which makes them cheap to write and to
// remove. A table's delta relation is a view that unpacks them.
#pragma once

#include "engine/delta.hpp"
#include "table/output/output_log.hpp"

namespace trickle::table {

/// The deletions, then the insertions. What there is no room for is only counted, for the finalizer to refuse.
Payload write_payload(Oid table, WantedBatch batch, std::span<const engine::Delta *> deltas);

int64 count_chunks(Oid table, int64 token, Snapshot snapshot);
/// Those of a table, or of a table and a token.
void remove_chunks(pg::Key key);

Oid create_delta_relation(Oid table);

} // namespace trickle::table
