// Waiting for a database's decoder. What it publishes is only a hint: the slot's record is the truth.
#pragma once

#include "feed/source.hpp"
#include "pg/session/shared_memory.hpp"
#include "worker/task.hpp"

namespace trickle::feed {

/// Its notes are the origin of its slot, and the position up to which it has decoded.
extern const worker::Kind decoding;
inline constexpr worker::Task decoder(decoding);

/// Whether this server can run a decoder at all.
bool can_decode();
/// The origin of the slot that the decoder is working from; empty until it is.
std::optional<XLogRecPtr> decoded_origin();
/// Starts the decoder if need be, and waits for that, but not for long.
std::optional<XLogRecPtr> await_decoder();

enum class Drain {
    Done,
    /// The slot no longer has the source's changes.
    Lost,
    /// The decoder cannot start, or is stuck.
    Stalled,
};

/// Waits until the buffer has the changes of every transaction that `frontier` sees. It only waits under WAL capture.
Drain drain(const Source &source, const core::Frontier &frontier);

} // namespace trickle::feed
