// The output plug-in. Its callbacks may read catalogs but write nothing, so they spool batches for the decoder.
#pragma once

#include "feed/buffers/buffer.hpp"
#include "feed/wal/drain.hpp"

namespace trickle::feed {

/// What the plug-in has come across since the decoder last looked.
struct Sightings {
    Size spooled_bytes = 0;
    bool any_commit = false;
    bool catalog_change = false;
};

/// Until this is called the plug-in refuses to start, so that no other client takes changes out of the slot.
Sightings &start_spool();

/// Writes the spooled batches to their buffers, in the current transaction.
void store_spool();

} // namespace trickle::feed
