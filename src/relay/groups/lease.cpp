#include "relay/groups/lease.hpp"

#include "pg/fence.hpp"
#include "relay/groups/checkpoint.hpp"
#include "relay/control.hpp"
#include "relay/partitions/shares.hpp"
#include "pg/session/locks.hpp"
#include "relay/delivery/delivery.hpp"

namespace trickle::relay {

namespace {

const ControlTable<Lease> leases("lease", [](Lease &row, pg::Columns &column) {
    column("group_id", row.group);
    column("holder", row.holder);
    column("fencing_token", row.token);
    column("expires_at", row.expires_at, TIMESTAMPTZOID);
    column("seat", row.seat);
});

std::optional<Lease> find_lease(const Group &group, int64 token) {
    pg::Vector<Lease> all = leases_of(group.id);
    const Lease *found = std::ranges::find(all, token, &Lease::token);
    return found == all.end() ? std::nullopt : std::optional(*found);
}

/// Those who hold partitions share the Group lock, so that none waits for another's transaction.
Group lock_lease(const Group &group, int64 token) {
    if (!group.options.has("partitions"))
        return lock_group(group);
    if (Group now = lock_group(group, ShareLock); !now.options.has("partitions"))
        return lock_group(now);
    if (std::optional<Lease> lease = find_lease(group, token))
        pg::lock(pg::Lock::Seat, seat_key(group.id, lease->seat), ExclusiveLock);
    return group;
}

void end_lease(const Lease &lease) {
    if (lease.holder)
        leases.put({lease.group, lease.seat, nullptr, lease.token, GetCurrentTimestamp()});
}

} // namespace

Lease get_lease(feed::ConsumerId group, int seat) {
    return leases.find({group, seat}).value_or(Lease{group, seat});
}

pg::Vector<Lease> leases_of(feed::ConsumerId group) {
    return leases.select({group});
}

void store_lease(const Lease &lease) {
    leases.put(lease);
}

std::optional<int64> acquire_lease(const Group &group, const char *holder, TimestampTz expires_at) {
    // One that came from a dump has none yet.
    if (Standing shared = group.options.has("partitions") ? Standing::of(lock_group(group, ShareLock)) : Standing{};
        !shared.partitions.empty())
        return acquire_share(shared, holder, expires_at);
    // Before the lock too, which the holder has for as long as a transaction that acknowledges is open.
    if (get_lease(group.id, 0).is_held_by_other_than(holder))
        return std::nullopt;
    Standing standing = Standing::of(lock_group(group));
    if (!standing.partitions.empty())
        return acquire_share(standing, holder, expires_at);
    Lease lease = get_lease(group.id, 0);
    if (lease.is_held_by_other_than(holder))
        return std::nullopt;
    // A copy of the database must not hand out the token that its original has.
    bool is_sound = standing.mismatch() == nullptr;
    if (!lease.is_held() || !is_sound || lease.token < standing.progress.epoch) {
        // The last holder may have applied part of the snapshot.
        if (Checkpoint &checkpoint = standing.checkpoint;
            is_sound && (checkpoint.snapshot != 0 || checkpoint.later_snapshot != 0) && lease.token != 0) {
            checkpoint.snapshot_epoch =
                pg::next_token(std::max(checkpoint.snapshot_epoch, checkpoint.later_snapshot_epoch));
            checkpoint.later_snapshot_epoch = checkpoint.snapshot_epoch + 1;
            standing.save_at(checkpoint.position);
        }
        lease.token = pg::next_token(std::max(lease.token, standing.progress.epoch));
    }
    leases.put({group.id, 0, holder, lease.token, expires_at});
    return lease.token;
}

void raise_lease_lost(const Group &group, int64 token, const char *detail) {
    ereport(ERROR, errcode(pg::lease_lost),
            errmsg("fencing token " INT64_FORMAT " is not that of a lease on %s", token, group.description()),
            errdetail("%s", detail),
            errhint("Call trickle.acquire_lease(), and read again from the group's checkpoint."));
    pg_unreachable();
}

/// The lease is read after the standing, which is then one that this lease has had.
Standing share_for(const Standing &standing, int64 token) {
    std::optional<Lease> lease = find_lease(standing.group, token);
    if (!lease || !lease->is_held())
        raise_lease_lost(standing.group, token,
                         lease ? "That lease has ended." : "Another lease has been given out, or none.");
    return standing.at_seat(lease->seat);
}

Standing lock_share(const Group &group, int64 token) {
    Standing standing = Standing::of(lock_lease(group, token));
    standing.require_sound();
    return share_for(standing, token);
}

void require_reached(const Standing &share, int64 token, int64 position) {
    Hint hint = share.hint();
    if (position <= std::max(hint.reached, cursor_of(share).passed()))
        return;
    // The primary before may have given that position to another transaction.
    if (token < share.progress.epoch && find_envelope(share.group.stream, position).value_or(Envelope{}).epoch > token)
        raise_lease_lost(share.group, token, "It is from before a failover, and that position from after it.");
    if (hint.token == token)
        ereport(
            ERROR, errcode(pg::invalid_position),
            errmsg("position " INT64_FORMAT " has not been read under fencing token " INT64_FORMAT, position, token),
            errdetail("A new token stands for another share of the partitions of %s.", share.group.description()),
            errhint("Read again with no after_position."));
}

void release_lease(const Group &group, int64 token) {
    if (std::optional<Lease> lease = find_lease(lock_lease(group, token), token))
        end_lease(*lease);
}

void end_leases(const Group &group) {
    std::ranges::for_each(leases_of(group.id), end_lease);
}

} // namespace trickle::relay
