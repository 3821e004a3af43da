// The changes that this transaction has made and not yet written to their buffers.
#pragma once

#include "core/frontier.hpp"
#include "feed/layout.hpp"

namespace trickle::feed {

void install_transaction_callbacks();

/// Has the commit listener told of the source.
void note_change(Oid source);

/// Queues one encoded change.
void enqueue(const Layout &layout, std::string_view change);

/// Writes what is queued.
void flush();

/// Flushes, and returns the frontier of the active snapshot and this transaction's writes so far.
core::Frontier current_frontier();

/// Called once a commit is visible, with the sources that it changed. It must not raise.
using CommitListener = void (*)(std::span<const Oid> sources);
void set_commit_listener(CommitListener listener);

} // namespace trickle::feed
