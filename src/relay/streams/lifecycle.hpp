// Creating, changing and dropping streams.
#pragma once

#include "pg/values/options.hpp"
#include "relay/streams/stream.hpp"

namespace trickle::relay {

inline constexpr const char *stream_options[] = {"publication", "resume_window"};

void create_stream(const char *name, const pg::Vector<Oid> &tables, const pg::Options &options);
void alter_stream(Oid view, const std::optional<pg::Vector<Oid>> &tables, const pg::Options &options);

/// Takes the Retain lock, shared, and returns the stream as it is then. One that came from a dump starts to capture.
Stream hold_stream(Oid view);

/// With its groups, but not its view.
void forget_stream(Oid view);

} // namespace trickle::relay
