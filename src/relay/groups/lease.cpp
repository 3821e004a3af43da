#include "relay/groups/lease.hpp"

#include "pg/fence.hpp"
#include "relay/groups/checkpoint.hpp"
#include "relay/control.hpp"

namespace trickle::relay {

namespace {

struct Lease {
    feed::ConsumerId group;
    const char *holder = nullptr;
    int64 token = 0;
    TimestampTz expires_at = 0;

    bool is_held() const { return holder && GetCurrentTimestamp() < expires_at; }
    bool is_held_by_other_than(const char *other) const { return is_held() && strcmp(holder, other) != 0; }
};

const ControlTable<Lease> leases("lease", [](Lease &row, pg::Columns &column) {
    column("group_id", row.group);
    column("holder", row.holder);
    column("fencing_token", row.token);
    column("expires_at", row.expires_at, TIMESTAMPTZOID);
});

Lease get_lease(const Group &group) {
    return leases.find({group.id}).value_or(Lease{group.id});
}

} // namespace

std::optional<int64> acquire_lease(const Group &group, const char *holder, TimestampTz expires_at) {
    // Before the lock too, which the holder has for as long as a transaction that acknowledges is open.
    if (get_lease(group).is_held_by_other_than(holder))
        return std::nullopt;
    Standing standing = Standing::of(lock_group(group));
    Lease lease = get_lease(group);
    if (lease.is_held_by_other_than(holder))
        return std::nullopt;
    // A copy of the database must not hand out the token that its original has.
    bool is_sound = standing.mismatch() == nullptr;
    if (!lease.is_held() || !is_sound) {
        // The last holder may have applied part of the snapshot.
        if (Checkpoint &checkpoint = standing.checkpoint;
            is_sound && (checkpoint.snapshot != 0 || checkpoint.later_snapshot != 0) && lease.token != 0) {
            checkpoint.snapshot_epoch =
                pg::next_token(std::max(checkpoint.snapshot_epoch, checkpoint.later_snapshot_epoch));
            checkpoint.later_snapshot_epoch = checkpoint.snapshot_epoch + 1;
            standing.save_at(checkpoint.position);
        }
        lease.token = pg::next_token(lease.token);
    }
    leases.put({group.id, holder, lease.token, expires_at});
    return lease.token;
}

void require_lease(const Group &group, int64 token) {
    if (Lease lease = get_lease(group); lease.token != token || !lease.is_held())
        ereport(
            ERROR, errcode(pg::lease_lost),
            errmsg("fencing token " INT64_FORMAT " is not that of the lease on %s", token, group.description()),
            errdetail(lease.token == token ? "That lease has ended." : "Another lease has been given out, or none."),
            errhint("Call trickle.acquire_lease(), and read again from the group's checkpoint."));
}

void end_lease(const Group &group, std::optional<int64> token) {
    if (Lease lease = get_lease(group); lease.holder && lease.token == token.value_or(lease.token))
        leases.put({group.id, nullptr, lease.token, GetCurrentTimestamp()});
}

} // namespace trickle::relay
