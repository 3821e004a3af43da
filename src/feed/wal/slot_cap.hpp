// The cap on the WAL that a slot holds back, which it does from the start of the oldest running write transaction.
//
// Past the cap, sources go over to triggers, which loses nothing, and the slot is given up. They come back once that
// transaction has ended. If it is a writer of a source itself, that cannot be done, and in the end the slot is given
// up all the same. But not if a stream would lose changes by that, since those cannot be computed again.
#pragma once

#include "pg/server.hpp"

namespace trickle::feed {

/// In bytes. `server_cap` is trickle.max_retention.
int64 slot_cap(int server_cap);

/// Call it outside any transaction.
void relieve_slot(int server_cap);

} // namespace trickle::feed
