// The changes that this transaction has made and not yet written to their buffers.
#pragma once

#include "core/changes/frontier.hpp"
#include "feed/buffers/buffer.hpp"
#include "feed/capture/layout.hpp"
#include "feed/capture/encode.hpp"

namespace trickle::feed {

void install_transaction_callbacks();

/// Has the commit listeners told of the source.
void note_change(Oid source, bool is_ordered);

/// Does nothing unless the source is ordered.
void mark(Oid source, Mark mark);

/// Tells those who have yet to read the source's buffer that changes are missing from it here.
void mark_interruption(const Source &source);

void mark_origin(const Source &source, TimestampTz time);

/// Queues one encoded change.
void enqueue(const Layout &layout, const EncodedChange &change);
/// The same, however full the run is.
void enqueue_in_same_run(const Layout &layout, const EncodedChange &change);

/// Writes what is queued.
void flush();

/// Flushes, and returns the frontier of the active snapshot and this transaction's writes so far.
core::Frontier current_frontier();
/// The same, for a snapshot that is taken now.
core::Frontier present_frontier();

// For a reader that must write nothing.

/// As current_frontier(), but it leaves out what is queued.
core::Frontier unflushed_frontier();
int64 count_unwritten_changes(Oid source);
/// They last until the next change.
pg::Vector<std::string_view> unwritten_batches(Oid source);
/// Whether this transaction may have changed the source in that command or a later one.
bool has_changes_from(Oid source, CommandId command);

/// It is told of a source's first change after each flush, and of some later ones. It must not look at the catalogs.
void set_change_listener(void (*listener)(Oid source));

/// Called once a commit is visible, with the sources that it changed. It must not raise.
using CommitListener = void (*)(std::span<const Oid> sources);
void add_commit_listener(CommitListener listener);
/// The same, for a commit that changed an ordered source.
void set_ordered_commit_listener(void (*listener)());

} // namespace trickle::feed
