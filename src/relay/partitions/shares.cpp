#include "relay/partitions/shares.hpp"

#include "pg/catalog/sequence.hpp"
#include "pg/session/locks.hpp"
#include "relay/delivery/delivery.hpp"
#include "relay/groups/lease.hpp"

namespace trickle::relay {

namespace {

/// For so long a holder that has got nothing keeps its claim. It has no token with which to release that.
constexpr TimestampTz longest_claim = 30 * USECS_PER_SEC;

bool try_lock_seat(feed::ConsumerId group, int seat) {
    return pg::try_lock(pg::Lock::Seat, seat_key(group, seat), ExclusiveLock);
}

/// The holder's own, or else a free one. It is locked.
std::optional<Lease> take_seat(const Standing &standing, const char *holder) {
    feed::ConsumerId group = standing.group.id;
    for (const Lease &lease : leases_of(group))
        if (pg::is_same_text(lease.holder, holder)) {
            pg::lock(pg::Lock::Seat, seat_key(group, lease.seat), ExclusiveLock);
            if (Lease now = get_lease(group, lease.seat); !now.is_held_by_other_than(holder))
                return now;
        }
    for (int seat = 0; seat < standing.partitions.size(); seat++)
        if (!get_lease(group, seat).is_held() && try_lock_seat(group, seat)) {
            if (Lease now = get_lease(group, seat); !now.is_held())
                return now;
            pg::unlock(pg::Lock::Seat, seat_key(group, seat), ExclusiveLock);
        }
    return std::nullopt;
}

/// Greater than any that the group has given out. Its last digits are the seat's, so two made at once still differ.
int64 new_token(const Group &group, const Lease &lease) {
    int64 latest = get_progress(group.stream).epoch;
    for (const Lease &each : leases_of(lease.group))
        latest = std::max(latest, each.token);
    return (pg::next_token(latest) / max_partitions + 1) * max_partitions + lease.seat;
}

void renew_token(const Group &group, Lease &lease) {
    lease.token = new_token(group, lease);
    change_hint(seat_key(lease.group, lease.seat),
                [&](Hint &hint) { hint = {.read_at = hint.read_at, .token = lease.token}; });
}

class Balance {
  public:
    Balance(const Standing &standing, int own);

    /// Returns whether the caller's share has changed.
    bool even_out();
    bool has_share() const { return counts_[own_] > 0; }

  private:
    int excess(int seat) const { return counts_[seat] - quotas_[seat]; }
    bool can_take_from(int seat);
    int move(int from, int to, int count);

    Group group_;
    int own_;
    std::array<int, spare_seat + 1> counts_ = {};
    std::array<int, spare_seat + 1> quotas_ = {};
};

Balance::Balance(const Standing &standing, int own) : group_(standing.group), own_(own) {
    for (const Partition &partition : partitions_of(group_.id))
        counts_[partition.seat]++;
    pg::Vector<int> seats = {own};
    for (const Lease &lease : leases_of(group_.id))
        if (lease.is_held())
            seats.intern(lease.seat);
    // What does not divide evenly stays with those who have most, so that little moves.
    std::ranges::sort(seats, {}, [&](int seat) { return std::pair(-counts_[seat], seat); });
    for (int rank = 0; rank < seats.size(); rank++)
        quotas_[seats[rank]] = (standing.partitions.size() + seats.size() - 1 - rank) / seats.size();
}

/// If so, the seat is locked, and a holder of it is fenced.
bool Balance::can_take_from(int seat) {
    if (!try_lock_seat(group_.id, seat))
        return false;
    Lease lease = get_lease(group_.id, seat);
    if (!lease.is_held())
        return true;
    int64 passed = cursor_of(Standing::of(group_).at_seat(seat)).passed();
    // Its reader looks at the same hint before it returns any row.
    Hint after = change_hint(seat_key(group_.id, seat), [&](Hint &hint) {
        if (quotas_[seat] > 0 && hint.token == lease.token && hint.delivered <= passed)
            hint.token = -lease.token;
    });
    if (after.token != -lease.token) {
        pg::unlock(pg::Lock::Seat, seat_key(group_.id, seat), ExclusiveLock);
        return false;
    }
    lease.token = new_token(group_, lease);
    store_lease(lease);
    change_hint(seat_key(group_.id, seat), [&](Hint &hint) { hint.token = -lease.token; });
    return true;
}

/// Returns how many there were to move.
int Balance::move(int from, int to, int count) {
    int moved = 0;
    for (Partition partition : partitions_of(group_.id))
        if (partition.seat == from && moved < count) {
            partition.seat = to;
            store_partition(partition);
            moved++;
        }
    counts_[from] -= moved;
    counts_[to] += moved;
    return moved;
}

bool Balance::even_out() {
    if (excess(own_) > 0)
        return try_lock_seat(group_.id, spare_seat) && move(own_, spare_seat, excess(own_)) > 0;
    int moved = 0;
    for (bool is_held : {false, true})
        for (int seat = spare_seat; seat >= 0 && excess(own_) < 0; seat--)
            if ((quotas_[seat] > 0) == is_held && excess(seat) > 0 && can_take_from(seat))
                moved += move(seat, own_, std::min(excess(seat), -excess(own_)));
    return moved > 0;
}

} // namespace

std::optional<int64> acquire_share(const Standing &standing, const char *holder, TimestampTz expires_at) {
    std::optional<Lease> lease = take_seat(standing, holder);
    if (!lease)
        return std::nullopt;
    Balance balance(standing, lease->seat);
    // A copy of the database must not hand out the token that its original has.
    if (balance.even_out() || !lease->is_held() || standing.mismatch() || lease->token < standing.progress.epoch ||
        get_hint(seat_key(lease->group, lease->seat)).token < 0)
        renew_token(standing.group, *lease);
    lease->holder = holder;
    lease->expires_at = balance.has_share() ? expires_at : std::min(expires_at, GetCurrentTimestamp() + longest_claim);
    store_lease(*lease);
    pg::wait_point("share_acquired");
    return balance.has_share() ? std::optional(lease->token) : std::nullopt;
}

} // namespace trickle::relay
