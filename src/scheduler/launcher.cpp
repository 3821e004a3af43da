// The launcher starts a scheduler in each database. One that finds nothing to schedule ends, and is started
// again only when a backend there asks for it. It also keeps the decoders and the services running.
#include "feed/drain.hpp"
#include "feed/janitor.hpp"
#include "feed/slot.hpp"
#include "feed/slot_cap.hpp"
#include "scheduler/hooks.hpp"
#include "scheduler/process.hpp"
#include "scheduler/service.hpp"

extern "C" {
#include "catalog/pg_database.h"
}

namespace trickle::scheduler {

namespace {

/// Also how often one database may be looked at, however often it asks.
constexpr core::Microseconds restart_delay = 250 * core::millisecond;
constexpr core::Microseconds max_restart_delay = 10 * core::second;

class Launcher {
  public:
    /// Returns when to come back.
    core::Microseconds step();

  private:
    struct Entry {
        Oid database;
        bool is_wanted = true;
        BackgroundWorkerHandle *scheduler = nullptr;
        int slot = 0;
        core::Microseconds started_at = 0;
        core::Microseconds delay = restart_delay;
    };

    void list_databases();
    bool take_requests();
    bool reap(Entry &entry);
    bool start(Entry &entry);

    pg::Vector<Entry> entries_;
    bool has_listed_ = false;
    core::Microseconds warned_at_ = 0;
};

void Launcher::list_databases() {
    MemoryContext lasting = CurrentMemoryContext;
    pg::in_transaction([&] {
        pg::Vector<Oid> present;
        Relation catalog = table_open(DatabaseRelationId, AccessShareLock);
        TableScanDesc scan = table_beginscan_catalog(catalog, 0, nullptr);
        while (HeapTuple tuple = heap_getnext(scan, ForwardScanDirection)) {
            auto *database = reinterpret_cast<Form_pg_database>(GETSTRUCT(tuple));
            if (database->datallowconn && !database->datistemplate && database->datconnlimit != DATCONNLIMIT_INVALID_DB)
                present.push_back(database->oid);
        }
        table_endscan(scan);
        table_close(catalog, AccessShareLock);

        for (int i = entries_.size() - 1; i >= 0; i--)
            if (int known = present.index_of(entries_[i].database); known < present.size())
                present.erase(known);
            else if (entries_[i].scheduler == nullptr)
                entries_.erase(i);
        for (Oid database : present)
            pg::in_context(lasting, [&] { entries_.push_back({database}); });
    });
}

bool Launcher::take_requests() {
    Shared taken;
    with_mutex([&] {
        taken.request_count = std::exchange(shared->request_count, 0);
        std::ranges::copy(shared->requests, taken.requests);
    });
    std::size_t count = taken.request_count;
    for (Entry &entry : entries_)
        entry.is_wanted |=
            count > std::size(taken.requests) || std::count(taken.requests, taken.requests + count, entry.database) > 0;
    return count > 0;
}

bool Launcher::reap(Entry &entry) {
    if (entry.scheduler == nullptr || !has_ended(entry.scheduler))
        return false;
    pfree(std::exchange(entry.scheduler, nullptr));
    Database &database = shared->databases()[entry.slot];
    bool has_failed = !with_mutex([&] { return database.has_no_work; });
    bool failed_at_once = has_failed && now() - entry.started_at < max_restart_delay;
    entry.delay = failed_at_once ? std::min(entry.delay * 2, max_restart_delay) : restart_delay;
    entry.is_wanted |= has_failed;
    pg_atomic_write_u32(&database.oid, InvalidOid);
    return has_failed;
}

bool Launcher::start(Entry &entry) {
    Database *database = find_database(InvalidOid);
    if (database == nullptr)
        return false;
    entry.slot = static_cast<int>(database - shared->databases().data());
    with_mutex([&] { database->has_no_work = false; });
    pg_atomic_exchange_u32(&database->oid, entry.database);
    entry.scheduler = start_process("scheduler", {entry.database, entry.slot, 0, 0});
    if (entry.scheduler == nullptr) {
        pg_atomic_write_u32(&database->oid, InvalidOid);
        return false;
    }
    entry.is_wanted = false;
    entry.started_at = now();
    return true;
}

core::Microseconds Launcher::step() {
    bool should_list = take_requests() || !std::exchange(has_listed_, true);
    for (Entry &entry : entries_)
        should_list |= reap(entry);
    if (should_list)
        list_databases();

    core::Microseconds wake_at = core::Agenda::never;
    // Longest waiting first, in case there is not room for all.
    std::sort(entries_.begin(), entries_.end(),
              [](const Entry &a, const Entry &b) { return a.started_at < b.started_at; });
    for (Entry &entry : entries_) {
        if (!enabled || !entry.is_wanted || entry.scheduler)
            continue;
        if (now() < entry.started_at + entry.delay) {
            wake_at = std::min(wake_at, entry.started_at + entry.delay);
        } else if (!start(entry)) {
            with_mutex([] { shared->is_full = true; });
            if (warned_at_ == 0)
                warned_at_ = now();
            if (now() - warned_at_ > 6 * max_restart_delay) {
                warned_at_ = now();
                ereport(WARNING, errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
                        errmsg("could not start a trickle scheduler for the database with OID %u", entry.database),
                        errhint("Increase max_worker_processes."));
            }
            return now() + restart_delay;
        }
    }
    warned_at_ = 0;
    with_mutex([] { shared->is_full = false; });
    return wake_at;
}

/// A slot that nobody reads holds back the WAL, so each gets a decoder, if only to be dropped by it. One that
/// holds back too much gets a janitor. Returns when to look again.
core::Microseconds watch_slots() {
    static core::Microseconds next_look = 0;
    if (!feed::can_decode())
        return core::Agenda::never;
    if (now() < next_look)
        return next_look;
    MemoryContext scratch = pg::make_context("trickle slots");
    for (const feed::OwnSlot &slot : pg::in_context(scratch, feed::own_slots))
        if (!slot.is_in_use)
            feed::start_decoder(slot.database);
        else if (slot.held_wal > feed::slot_cap(feed::max_retention))
            pg::start_for_database("janitor", slot.database);
    MemoryContextDelete(scratch);
    return next_look = now() + core::second;
}

/// The schedulers of an earlier launcher report to nobody, so they make way for new ones.
void dismiss_orphans() {
    for (Database &database : shared->databases()) {
        pg_atomic_exchange_u32(&database.oid, InvalidOid);
        while (with_mutex([&] { return database.scheduler.pid; }) != 0) {
            wake(database.scheduler);
            pg::sleep_until(now() + 10 * core::millisecond);
        }
    }
}

} // namespace

} // namespace trickle::scheduler

extern "C" PGDLLEXPORT void trickle_launcher_main(Datum) {
    using namespace trickle;
    using namespace trickle::scheduler;
    enter(shared->launcher);
    pg::connect(InvalidOid);
    dismiss_orphans();
    for (Launcher launcher;;)
        pg::sleep_until(std::min({launcher.step(), watch_slots(), start_services(), tenant.look_after()}));
}
