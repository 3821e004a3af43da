// The changes that a group's reader has rejected. They are in its quarantine, and are not delivered from their own
// places again. To be replayed, each gets a new position in the stream, and so is acknowledged like any other.
//
// A reader adds one under the lock for its share. All else is done under the group's Cursor lock.
#pragma once

#include "relay/groups/checkpoint.hpp"
#include "relay/groups/quarantine.hpp"
#include "relay/log/log.hpp"

namespace trickle::relay {

/// Raises TK046 unless the share has been given that change, and has yet to acknowledge it.
void reject_change(const Standing &share, const char *change_id, const char *reason);

/// Replays or drops it. Returns false if the group has no such dead letter.
bool resolve_dead_letter(const Group &group, const char *change_id, Remedy remedy);

/// But for those that have been replayed and acknowledged.
bool has_dead_letters(const Standing &standing);

/// Gives positions to some of those that are due. Returns whether all now have one.
bool place_dead_letters(feed::ConsumerId group, LogWriter &log);
/// Removes those that have been replayed and acknowledged.
void forget_replayed(const Standing &standing);
/// For a group that is about to be moved: those that it has yet to get will have new positions.
void replay_anew(const Standing &standing);

/// For one delivery.
class DeadLetters {
  public:
    explicit DeadLetters(const Group &group) : group_(group.id), next_(group.is_plain() ? 0 : PG_INT64_MAX) {
        if (!group.is_plain())
            due_.emplace();
    }

    /// For changes in the order of the stream.
    bool has(const Change &change) { return change.number(Change::position) >= next_ && look_up(change); }
    std::optional<Poison> replayed_at(int64 position);

  private:
    bool look_up(const Change &change);

    feed::ConsumerId group_;
    MemoryContext context_ = CurrentMemoryContext;
    /// None is before this position.
    int64 next_;
    /// In order of their new positions.
    std::optional<pg::Vector<Poison>> due_;
};

/// Fills the fields from `id` on.
void replay_letter(const Poison &letter, Change &change);

} // namespace trickle::relay
