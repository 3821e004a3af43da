// Letting go of the batches that nobody will read.
#pragma once

#include "feed/source.hpp"

namespace trickle::feed {

/// The consumer's cursor, unless the source's buffer no longer reaches back to it.
std::optional<core::Frontier> live_cursor(Consumer consumer, Oid source);

/// Deletes the batches that every subscriber has read. It leaves them for later rather than wait.
void clean_up(Oid source);

/// Gives up the batches that only these subscribers have yet to read, so that they have to reseed.
void abandon(Oid source, std::span<const Consumer> consumers);

} // namespace trickle::feed
