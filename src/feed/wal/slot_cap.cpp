#include "feed/wal/slot_cap.hpp"

#include "feed/wal/drain.hpp"
#include "feed/capture/method.hpp"
#include "feed/wal/slot.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/process.hpp"

namespace trickle::feed {

namespace {

/// How many times the cap is worth holding to spare the consumers a reseed.
constexpr int64 grace_factor = 4;

pg::Vector<Oid> decoded_sources() {
    pg::Vector<Oid> decoded;
    for (const Source &source : pg::is_installed() ? all_sources() : pg::Vector<Source>())
        if (source.method == Method::Wal)
            decoded.push_back(source.relation);
    return decoded;
}

} // namespace

/// The server keeps max_wal_size in any case.
int64 slot_cap(int server_cap) {
    return std::max(int64{server_cap} * 1024, int64{max_wal_size_mb} * 1024 * 1024);
}

void relieve_slot(int server_cap) {
    if (!can_decode() || held_wal() <= slot_cap(server_cap))
        return;
    MemoryContext lasting = CurrentMemoryContext;
    pg::Vector<Oid> decoded;
    pg::try_transaction([&] { decoded = pg::in_context(lasting, decoded_sources); });
    for (Oid source : decoded)
        fall_back_to_triggers(source);

    bool is_given_up = false;
    ErrorData *error = pg::try_transaction([&] {
        auto is_unused = [] {
            return pg::try_lock(pg::Lock::Slot, InvalidOid, ExclusiveLock) && decoded_sources().empty();
        };
        auto has_stream = [](Oid source) { return find_source(source).value_or(Source{}).is_ordered; };
        is_given_up = is_unused() || (held_wal() > grace_factor * slot_cap(server_cap) &&
                                      std::ranges::none_of(decoded_sources(), has_stream));
        if (!is_given_up)
            return;
        // The next decoder finds no record, and so drops the slot.
        decoder.restart();
        if (pg::is_installed())
            remove_slot_record();
        ereport(decoded_sources().empty() ? LOG : WARNING, errcode(pg::history_lost),
                errmsg("giving up replication slot \"%s\", which holds back too much WAL", slot_name()),
                errdetail(decoded_sources().empty() ? "Triggers capture the changes until there is a new slot."
                                                    : "Whatever depended on it has to be rebuilt."),
                errhint("End the oldest write transaction, or raise trickle.max_retention."));
    });
    if (error == nullptr && is_given_up)
        decoder.summon();
}

} // namespace trickle::feed
