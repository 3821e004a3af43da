// A stream's view, whose one value describes the stream and its groups as they are when it is read or dumped.
#pragma once

#include "relay/streams/stream.hpp"
#include "pg/values/json.hpp"

namespace trickle::relay {

/// For the current role.
Oid create_stream_view(const char *name);

/// Gives the view the constant that stands for its description.
void refer_to_itself(Oid view);

/// A pg::Describer.
std::optional<pg::Json> describe_stream(Oid view, Snapshot snapshot, bool with_secrets);

/// Makes a stream of a view that a dump has brought back. It captures nothing until it is first used.
void adopt_view(Oid view);

} // namespace trickle::relay
