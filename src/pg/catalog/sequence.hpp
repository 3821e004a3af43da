// Numbers that grow: from the extension's own sequences, or by the clock.
#pragma once

#include "pg/server.hpp"

namespace trickle::pg {

/// What nextval() would give, for any role. But the session's lastval() stays as it was: a writer may be about to ask
/// it for the key of the row that it has inserted. It is greater than `floor`.
int64 next_in_sequence(const char *name, int64 floor = 0);

/// Greater than `previous`. It follows the clock, so that a server which has lost its latest commits, as in a failover
/// or a restore, does not give out a number again.
int64 next_token(int64 previous);

} // namespace trickle::pg
