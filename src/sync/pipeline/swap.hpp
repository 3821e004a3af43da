// The end of a rebuild.
#pragma once

#include "sync/pipeline/pipeline.hpp"

namespace trickle::sync {

/// For a staged generation that has caught up: verifies it, and puts it in place of the live one. Returns CaughtUp if
/// it has to wait for that one. Otherwise the session is of no more use.
Pumped verify_and_swap(Session &session);

} // namespace trickle::sync
