// Creating, changing and dropping streams.
#pragma once

#include "pg/values/options.hpp"
#include "relay/streams/stream.hpp"
#include "pg/ddl/followers.hpp"

namespace trickle::relay {

inline constexpr const char *stream_options[] = {"publication", "resume_window"};

void create_stream(const char *name, const pg::Vector<Oid> &tables, const pg::Options &options);
void alter_stream(Oid view, const std::optional<pg::Vector<Oid>> &tables, const pg::Options &options);

/// Whether it is what create_stream() would make of these.
bool is_defined_as(const Stream &stream, pg::Vector<Oid> tables, const pg::Options &options);

extern const pg::Follower stream_follower;

/// Takes the Retain lock, shared, and returns the stream as it is then. One that came from a dump starts to capture.
Stream hold_stream(Oid view);

/// With its groups, but not its view.
void forget_stream(Oid view);

} // namespace trickle::relay
