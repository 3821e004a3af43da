// Creating, changing, rebuilding and dropping syncs. The caller has checked its privileges.
#pragma once

#include "sync/definition/generation.hpp"

namespace trickle::sync {

/// For the current role. The caller has reserved the name.
void create_sync(const char *name, Oid stream, Oid server, const pg::Options &options);
/// With `is_paused` false, it resumes the sync.
void alter_sync(const char *name, const pg::Options &options, std::optional<bool> is_paused);
void rebuild_sync(const char *name, const pg::Options &options);
/// Alters it to have these options, or rebuilds it for another mapping. Returns false if it has them already.
bool replace_sync(const Generation &live, Oid server, const pg::Options &options);
/// Unless `is_confirmed`, it raises rather than discard changes that cannot be computed again.
void drop_sync(const char *name, bool is_confirmed);

// The worker calls these, with the generation locked. They store it.

/// Starts a rebuild if there is none. Until that is swapped in, these tables of the live generation stand still; or
/// all, if none is given or it cannot go on without them.
void await_rebuild(Generation &live, const char *reason, std::span<const Oid> tables = {});
/// Gives it a new snapshot. For a log that follows its backlog, and is of only these tables if any are given. Returns
/// false if it has stopped instead, since its mapping no longer suits its tables.
bool reseed(const relay::Stream &stream, Generation &generation, Reseed cause, std::span<const Oid> tables);
/// Pauses, unless its options or the caller let it rebuild.
void meet_new_mapping(Generation &generation, const char *reason, int64 position, bool may_rebuild = false);
/// For a transaction or a swap that the destination has refused as a whole.
void meet_refusal(Generation &generation, const ErrorData &error);

/// Makes it the live generation, which it is already at the destination. The caller does not hold its lock.
void finish_swap(const Generation &staged);

} // namespace trickle::sync
