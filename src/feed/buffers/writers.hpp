// Which transaction last wrote a batch for each source, or altered it. With that, a source in which nothing has
// happened costs a refresh no lock and no read. It is a hint in shared memory that errs only towards "something has".
#pragma once

#include "core/changes/frontier.hpp"
#include "pg/server.hpp"

namespace trickle::feed {

/// Without a preloaded library it does nothing, and no source is ever quiet.
void install_last_writers();

/// Before the batch is written.
void note_batch(Oid source, core::Xid xid);

/// Whether it is sure that the frontier covers every batch in the source's buffer. The decoder may have more to write.
bool is_quiet_since(Oid source, const core::Frontier &frontier);
/// Whether it is sure that the frontier sees every transaction that has changed the relation's definition or files.
bool is_unaltered_since(Oid relation, const core::Frontier &frontier);

} // namespace trickle::feed
