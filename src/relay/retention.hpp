// Letting go of what every group has acknowledged, once it has left the resume window too.
#pragma once

#include "relay/stream.hpp"

namespace trickle::relay {

/// Whether the feed has every change to the stream's tables that the frontier does not cover.
bool is_kept_after(Oid stream, const std::optional<core::Frontier> &frontier);

/// The caller holds the Order and Retain locks. `server_cap` is the server's trickle.max_retention.
void apply_retention(const Stream &stream, int server_cap);

} // namespace trickle::relay
