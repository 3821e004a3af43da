// Numbers from the extension's own sequences.
#pragma once

#include "pg/server.hpp"

namespace trickle::pg {

/// What nextval() would give, for any role. But the session's lastval() stays as it was: a writer may be about to ask
/// it for the key of the row that it has inserted. It is greater than `floor`.
int64 next_in_sequence(const char *name, int64 floor = 0);

} // namespace trickle::pg
