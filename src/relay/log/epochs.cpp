#include "relay/log/epochs.hpp"

#include "feed/promotion.hpp"
#include "relay/control.hpp"
#include "relay/log/log.hpp"
#include "relay/groups/lease.hpp"

namespace trickle::relay {

namespace {

struct Epoch {
    Oid stream;
    int64 epoch;
    uint64 system_identifier;
    int64 timeline;
    XLogRecPtr commit_lsn;
    bool is_whole;

    bool was_at(const feed::Identity &identity) const {
        return system_identifier == identity.system_identifier && timeline == identity.timeline;
    }
};

const ControlTable<Epoch> epochs("epoch", [](Epoch &row, pg::Columns &column) {
    column("stream", row.stream);
    column("epoch", row.epoch);
    column("system_identifier", row.system_identifier);
    column("timeline", row.timeline);
    column("commit_lsn", row.commit_lsn, PG_LSNOID);
    column("is_whole", row.is_whole);
});

/// As it would be on record if it ended now.
Epoch present_epoch(const Progress &progress) {
    const feed::Identity &identity = progress.identity;
    feed::Identity::Difference differs = identity.difference();
    // Only pg_upgrade takes a database to another cluster as it is.
    bool is_whole = !differs.database && (differs.cluster || !differs.timeline || RecoveryInProgress() ||
                                          feed::has_promotion_lost_nothing(identity.timeline, progress.standbys));
    return {progress.stream,   progress.epoch,      identity.system_identifier,
            identity.timeline, progress.commit_lsn, is_whole};
}

} // namespace

bool has_moved(const Progress &progress) {
    feed::Identity::Difference differs = progress.identity.difference();
    return differs.has_moved() || differs.cluster;
}

void begin_epoch(Progress &progress) {
    if (progress.epoch != 0)
        epochs.insert(present_epoch(progress));
    if (has_moved(progress))
        progress.standbys = {};
    // A lease is told from a later one by its token, whatever this server's clock says.
    for (const Group &group : groups_of(progress.stream))
        for (const Lease &lease : leases_of(group.id))
            progress.epoch = std::max(progress.epoch, lease.token);
    progress.epoch = pg::next_token(progress.epoch);
    progress.identity = feed::Identity::present();
}

bool has_all_delivered_since(const Progress &progress, const feed::Identity &identity) {
    pg::Vector<Epoch> all = epochs.select({progress.stream});
    all.keep_if([&](const Epoch &each) { return each.epoch < progress.epoch; });
    all.push_back(present_epoch(progress));
    bool has_all = false;
    for (const Epoch &each : all)
        has_all = (has_all || each.was_at(identity)) && each.is_whole;
    return has_all;
}

bool has_change(const Progress &progress, const ChangeName &name) {
    std::optional<Epoch> past = epochs.find({progress.stream, name.epoch});
    return name.is_own && (past ? name.commit_lsn <= past->commit_lsn
                                : name.epoch == progress.epoch && name.commit_lsn <= progress.commit_lsn);
}

std::optional<int64> position_of(const Progress &progress, const ChangeName &name, int64 after) {
    if (!name.is_own)
        return std::nullopt;
    return find_position(progress, after, [&](const Envelope &envelope, const core::TransactionHead &head) {
        return head.commit_lsn == name.commit_lsn && head.xid == name.xid && envelope.epoch == name.epoch;
    });
}

} // namespace trickle::relay
