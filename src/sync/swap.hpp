// The end of a rebuild.
#pragma once

#include "sync/session.hpp"

namespace trickle::sync {

/// For a staged generation that has caught up: verifies it, and puts it in place of the live one. Afterwards the
/// session is of no more use.
void verify_and_swap(Session &session);

} // namespace trickle::sync
