// Letting go of what every group has acknowledged, once it has left the resume window too.
#pragma once

#include "relay/streams/stream.hpp"
#include "feed/consumers/cap.hpp"
#include "feed/consumers/consumer.hpp"

namespace trickle::relay {

/// Whether the feed has every change to the stream's tables that the frontier does not cover.
bool is_kept_after(Oid stream, const std::optional<core::Frontier> &frontier);

/// Moves each group's hold on the feed up to its checkpoint, or marks it as cut off. The caller holds the Order lock.
void follow_groups(const Stream &stream);

/// The caller holds the Retain lock too. `server_cap` is the server's trickle.max_retention.
void trim_stream(const Stream &stream, int server_cap);

feed::Reading reading_of(const feed::Consumer &group);

} // namespace trickle::relay
