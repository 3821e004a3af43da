// Creating, changing, rebuilding and dropping syncs. The caller has checked its privileges.
#pragma once

#include "sync/definition/generation.hpp"
#include "sync/pipeline/session.hpp"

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

/// Starts a rebuild if there is none, and stops the live generation until that takes its place.
void await_rebuild(Generation &live, const char *reason);
/// Gives it a new snapshot, which for a log follows its backlog. Returns false if it has stopped instead, since its
/// mapping no longer suits its tables.
bool reseed(const relay::Stream &stream, Generation &generation, Reseed cause);
/// Pauses or rebuilds, as its options say.
void meet_new_mapping(Generation &generation, const char *reason, int64 position);

/// Makes it the live generation, which it is already at the destination. The caller does not hold its lock.
void finish_swap(const Generation &staged);

// The end of a rebuild.

/// For a staged generation that has caught up: verifies it, and puts it in place of the live one. Afterwards the
/// session is of no more use.
void verify_and_swap(Session &session);

} // namespace trickle::sync
