// Letting go of the batches that nobody will read.
#pragma once

#include "feed/source.hpp"

namespace trickle::feed {

/// Whether the source's buffer holds every batch that the frontier does not cover.
bool reaches(Oid source, const core::Frontier &from);

/// Where a consumer with this cursor has got to in the source.
core::Frontier place_in(const Subscription &subscription, const core::Frontier &cursor);

/// The consumer's place, unless the source's buffer no longer reaches back to it.
std::optional<core::Frontier> live_cursor(const Subscription &subscription);

/// For a consumer with no live cursor: whether that is because the source's capture was broken and has been mended.
bool precedes_capture(const Subscription &subscription);

/// Deletes the batches that every subscriber has read. It leaves them for later rather than wait.
void clean_up(Oid source);

/// Says that a consumer has read so much. Cleaning up asks every subscriber, so that is left to the janitor if there is
/// one.
void let_go(Oid source, int64 bytes);

/// What the buffer holds past this, some subscriber has yet to read.
std::optional<core::Frontier> read_by_all(Oid source);

/// Gives up the batches that only these subscribers have yet to read, so that they have to reseed.
void abandon(Oid source, std::span<const ConsumerId> consumers);

} // namespace trickle::feed
