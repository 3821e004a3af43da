// A stream's view, whose one value describes the stream and its groups. That is how they get into a dump.
#pragma once

#include "relay/stream.hpp"

namespace trickle::relay {

/// For the current role. It describes nothing yet.
Oid create_stream_view(const char *name);

/// Brings the view up to date, unless someone is using it. The relay then does so later.
void write_definition(Oid view);

/// Makes a stream of a view that a dump has brought back. It captures nothing until it is first used.
void adopt_view(Oid view);

} // namespace trickle::relay
