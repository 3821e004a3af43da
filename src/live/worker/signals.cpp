#include "live/worker/signals.hpp"

#include "core/hash.hpp"
#include "feed/capture/pending.hpp"
#include "live/worker/capture.hpp"
#include "live/subscribers/subscription.hpp"
#include "pg/ddl/events.hpp"
#include "pg/session/shared_memory.hpp"
#include "live/definition/lifecycle.hpp"

namespace trickle::live {

namespace {

constexpr std::size_t signal_count = 16384;
/// The lowest bit of a count says that someone reads it.
constexpr uint32 is_watched = 1, signal_step = 2;

pg_atomic_uint32 *signal_counts = nullptr;
uint64 changes_heard = 0;
/// In the transaction's memory.
pg::Vector<uint64> queries_to_call;

} // namespace

struct Signals {
    static void on_commit(std::span<const Oid> tables) {
        bool is_any_watched = false;
        for (Oid table : tables)
            if (Signal signal = Signal::of_table(table); pg_atomic_read_u32(signal.count_) & is_watched) {
                signal.raise();
                is_any_watched = true;
            }
        if (is_any_watched)
            requerier.summon();
    }

    static void on_transaction(XactEvent event, void *) {
        if (event == XACT_EVENT_PRE_COMMIT || queries_to_call.empty())
            return;
        for (uint64 hash : std::exchange(queries_to_call, {}))
            Signal(hash).raise();
        if (event == XACT_EVENT_COMMIT)
            requerier.summon();
    }
};

Signal::Signal(uint64 hash, Oid database) : count_(&signal_counts[(hash + database) % signal_count]) {}

Signal Signal::numbered(uint32 number) {
    return Signal(number, InvalidOid);
}

uint32 Signal::number() const {
    return count_ - signal_counts;
}

Signal Signal::of_table(Oid table) {
    return Signal(core::hash_bytes(core::bytes_of(table)));
}

Signal Signal::of_query(const char *name) {
    return Signal(core::hash_bytes(name));
}

Signal Signal::of_result(int64 id) {
    return Signal(core::hash_bytes(core::bytes_of(id)));
}

uint32 Signal::read() const {
    uint32 count = pg_atomic_read_u32(count_);
    pg_memory_barrier();
    return (count & is_watched ? count : pg_atomic_fetch_or_u32(count_, is_watched)) / signal_step;
}

uint32 Signal::glance() const {
    return pg_atomic_read_u32(count_) / signal_step;
}

void Signal::raise() const {
    pg_atomic_fetch_add_u32(count_, signal_step);
}

void install() {
    pg::on_ddl(pg::Event::Drop, {}, forget_dropped_queries);
    pg::add_follower(query_follower);
    feed::methods_of(feed::ConsumerKind::Live) = {report_query};
    if (!process_shared_preload_libraries_in_progress)
        return;
    pg::request_shared_area({"trickle live signals", [] { return sizeof(pg_atomic_uint32) * signal_count; },
                             [](void *memory, bool is_new) {
                                 signal_counts = static_cast<pg_atomic_uint32 *>(memory);
                                 for (pg_atomic_uint32 &count : std::span(signal_counts, is_new ? signal_count : 0))
                                     pg_atomic_init_u32(&count, 0);
                             }});
    feed::add_commit_listener(Signals::on_commit);
    RegisterXactCallback(Signals::on_transaction, nullptr);
    worker::add_kind(requerying);
}

void require_worker() {
    worker::require_pool("live queries");
    if (RecoveryInProgress())
        ereport(ERROR, errcode(ERRCODE_READ_ONLY_SQL_TRANSACTION), errmsg("live queries cannot be used on a standby"),
                errhint("Connect to the primary."));
}

void call_worker_at_commit(const char *live_query) {
    if (signal_counts)
        pg::in_context(TopTransactionContext, [&] { queries_to_call.intern(core::hash_bytes(live_query)); });
}

uint64 catalog_changes() {
    if (static bool is_listening = false; !std::exchange(is_listening, true)) {
        CacheRegisterRelcacheCallback([](Datum, Oid) { changes_heard++; }, 0);
        for (int catalog : {PROCOID, AUTHOID, AUTHMEMROLEMEM, NAMESPACEOID, DATABASEOID, ENUMOID})
            CacheRegisterSyscacheCallback(
                catalog, [](Datum, int, uint32) { changes_heard++; }, 0);
    }
    AcceptInvalidationMessages();
    return changes_heard;
}

} // namespace trickle::live
