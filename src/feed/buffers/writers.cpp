#include "feed/buffers/writers.hpp"

#include "pg/session/shared_memory.hpp"

extern "C" {
#include "storage/sinval.h"
}

namespace trickle::feed {

namespace {

/// Relations share a place by their OID alone, so that a copy of a database has the places of its template.
constexpr Oid place_count = 1 << 16;

/// Each holds the greatest transaction id that was noted in it.
struct LastWriters {
    /// Stands for all that happened before the server started, or was promoted. Zero until it is first needed.
    pg_atomic_uint64 floor;
    pg_atomic_uint64 batches[place_count];
    pg_atomic_uint64 alterations[place_count];
};
LastWriters *last_writers = nullptr;

void raise_to(pg_atomic_uint64 &place, core::Xid xid) {
    for (uint64 seen = pg_atomic_read_u64(&place); seen < xid && !pg_atomic_compare_exchange_u64(&place, &seen, xid);) {
    }
}

core::Xid floor_xid() {
    if (pg_atomic_read_u64(&last_writers->floor) == 0)
        raise_to(last_writers->floor, U64FromFullTransactionId(ReadNextFullTransactionId()) - 1);
    return pg_atomic_read_u64(&last_writers->floor);
}

bool sees_last(pg_atomic_uint64 (LastWriters::*places)[place_count], Oid relation, const core::Frontier &frontier) {
    if (last_writers == nullptr || RecoveryInProgress())
        return false;
    core::Xid last = std::max(floor_xid(), pg_atomic_read_u64(&(last_writers->*places)[relation % place_count]));
    return last < (frontier.running.empty() ? frontier.xmax : frontier.running[0]);
}

/// Others hear of an alteration only after it shows as committed. This tells them before.
void note_alterations(XactEvent event, void *) {
    core::Xid xid = U64FromFullTransactionId(GetTopFullTransactionIdIfAny());
    if ((event != XACT_EVENT_PRE_COMMIT && event != XACT_EVENT_PRE_PREPARE) || xid == 0)
        return;
    floor_xid();
    SharedInvalidationMessage *messages;
    bool has_init_file;
    int count = xactGetCommittedInvalidationMessages(&messages, &has_init_file);
    for (const SharedInvalidationMessage &message : std::span(messages, count))
        if (message.id == SHAREDINVALRELCACHE_ID)
            raise_to(OidIsValid(message.rc.relId) ? last_writers->alterations[message.rc.relId % place_count]
                                                  : last_writers->floor,
                     xid);
}

} // namespace

void install_last_writers() {
    if (!process_shared_preload_libraries_in_progress)
        return;
    pg::request_shared_area({"trickle last writers", [] { return sizeof(LastWriters); },
                             [](void *memory, bool) { last_writers = static_cast<LastWriters *>(memory); }});
    RegisterXactCallback(note_alterations, nullptr);
}

void note_batch(Oid source, core::Xid xid) {
    if (last_writers)
        raise_to(last_writers->batches[source % place_count], xid);
}

bool is_quiet_since(Oid source, const core::Frontier &frontier) {
    return sees_last(&LastWriters::batches, source, frontier);
}

bool is_unaltered_since(Oid relation, const core::Frontier &frontier) {
    return sees_last(&LastWriters::alterations, relation, frontier);
}

} // namespace trickle::feed
