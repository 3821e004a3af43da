// Switching a source between triggers and WAL.
//
// A switch keeps out the source's writers and changes its row in the catalog. The decoder reads that row as each
// writer saw it, so every change is captured by exactly one method, whether or not the switch commits.
#pragma once

#include "feed/source.hpp"

namespace trickle::feed {

/// `tables` hold the rows of `relation`. The caller has checked that they are ordinary tables of the current role.
/// With `is_deferred`, a switch to the WAL is left to the decoder, so that this transaction can still read its own
/// writes.
void set_method(Oid relation, std::span<const Oid> tables, Method method, bool is_deferred = false);

/// Whether any source is captured from the WAL, or waiting to be.
bool is_wal_wanted();

/// Keeps the slot until this transaction ends, and starts the decoder if the server can have one.
void ask_for_decoder();

/// For the decoder, outside any transaction: switches a source that has been waiting, unless it is busy.
void finish_switch_to_wal(Oid relation, XLogRecPtr origin);
/// The way back, for any other background process. The source goes on waiting for the decoder.
void fall_back_to_triggers(Oid relation);

} // namespace trickle::feed
