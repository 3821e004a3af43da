#include "relay/lease.hpp"

#include "pg/fence.hpp"
#include "relay/checkpoint.hpp"
#include "relay/control.hpp"

namespace trickle::relay {

namespace {

constexpr pg::Catalog leases = control("lease");

struct Lease {
    const char *holder = nullptr;
    int64 token = 0;
    TimestampTz expires_at = 0;

    bool is_held() const { return holder && GetCurrentTimestamp() < expires_at; }
    bool is_held_by_other_than(const char *other) const { return is_held() && strcmp(holder, other) != 0; }
};

Lease get_lease(const Group &group) {
    std::optional<pg::Row> row = leases.find({group.id});
    return row ? Lease{row->string(1), row->int8(2), row->int8(3)} : Lease{};
}

void store_lease(const Group &group, const Lease &lease) {
    leases.put({group.id}, {group.id, pg::text_or_null(lease.holder), Int64GetDatum(lease.token),
                            TimestampTzGetDatum(lease.expires_at)});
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
                next_token(std::max(checkpoint.snapshot_epoch, checkpoint.later_snapshot_epoch));
            checkpoint.later_snapshot_epoch = checkpoint.snapshot_epoch + 1;
            standing.save_at(checkpoint.position);
        }
        lease.token = next_token(lease.token);
    }
    store_lease(group, {holder, lease.token, expires_at});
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
        store_lease(group, {nullptr, lease.token, GetCurrentTimestamp()});
}

} // namespace trickle::relay
