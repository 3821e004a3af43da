// The launcher carries out what the pool decides. It has no database, and runs no task itself.
#include "pg/values/values.hpp"
#include "worker/shared.hpp"

extern "C" {
#include "catalog/pg_database.h"
}

namespace trickle::worker {

namespace {

using WorkerOrder = Pool::Worker::Order;

constexpr Microseconds first_backoff = 100 * core::millisecond, longest_backoff = 10 * core::second;
/// An idle task that had to make way, and that nobody summons, does not ask for a worker again before this.
constexpr Microseconds rest_after_leaving = 10 * core::second, exclusive_rest = core::second;

/// Those that are no template; and of them, those that take connections.
pg::Vector<Oid> databases_in_service, open_databases;
/// Of those in service, in their order.
pg::Vector<NameData> database_names;

/// Surveys each database that is new.
void list_databases() {
    pg::in_transaction([&] {
        pg::Vector<Oid> known = open_databases.copy();
        databases_in_service.truncate(0);
        database_names.truncate(0);
        open_databases.truncate(0);
        Relation catalog = table_open(DatabaseRelationId, AccessShareLock);
        TableScanDesc scan = table_beginscan_catalog(catalog, 0, nullptr);
        while (HeapTuple tuple = heap_getnext(scan, ForwardScanDirection))
            if (const auto &database = pg::form_of<FormData_pg_database>(tuple);
                !database.datistemplate && database.datconnlimit != DATCONNLIMIT_INVALID_DB)
                pg::in_context(TopMemoryContext, [&] {
                    databases_in_service.push_back(database.oid);
                    database_names.push_back(database.datname);
                    if (database.datallowconn && !known.contains(open_databases.push_back(database.oid)))
                        Task(survey, InvalidOid, database.oid).summon();
                });
        table_endscan(scan);
        table_close(catalog, AccessShareLock);
    });
}

bool database_exists(Oid database) {
    bool exists = !OidIsValid(database) || databases_in_service.contains(database);
    if (!exists)
        pg::in_transaction([&] { exists = SearchSysCacheExists1(DATABASEOID, ObjectIdGetDatum(database)); });
    return exists;
}

/// Puts back in the queue what a worker that has ended had. The caller holds the lock.
void release_tasks(int index) {
    Pool::Worker worker = shared->pool.workers()[index];
    for (int i = 0; i < std::ssize(shared->pool.tasks()); i++) {
        Pool::Task &task = shared->pool.tasks()[i];
        Entry &entry = shared->entries[i];
        if (task.worker != index)
            continue;
        entry.notes = {};
        bool has_failed = task.is_running || worker.state == Pool::Worker::State::Starting;
        if (has_failed && entry.is_job) {
            end_job(i, worker.order == WorkerOrder::Stop ? Entry::End::Stopped : Entry::End::Died);
        } else if (has_failed) {
            entry.begun = entry.answered;
            // The round of a server never ends.
            entry.failures = task.is_running && pg::now() - worker.since > longest_backoff ? 0 : entry.failures;
            task.due_at = entry.rests_until =
                pg::now() + std::min(first_backoff << std::min(entry.failures++, 10), longest_backoff);
        } else if (worker.order == WorkerOrder::Leave && entry.asked <= entry.begun &&
                   (entry.is_idle || worker.is_exclusive)) {
            task.due_at =
                std::max(task.due_at, pg::now() + (worker.is_exclusive ? exclusive_rest : rest_after_leaving));
        }
    }
    shared->pool.free_worker(index);
}

void forget_database(Oid database) {
    for (int i = 0; i < std::ssize(shared->pool.tasks()); i++)
        if (const Pool::Task &task = shared->pool.tasks()[i];
            task.is_used && task.database == database && !task.is_running)
            shared->entries[i].is_job ? end_job(i, Entry::End::Died) : remove_task(i);
}

class Launcher {
  public:
    /// Returns when to come back.
    Microseconds step();

  private:
    void reap();
    void start(int index, const Pool::Worker &worker, const char *name);
    void carry_out_orders();

    std::array<BackgroundWorkerHandle *, Pool::max_workers> handles_ = {};
    std::array<bool, Pool::max_workers> is_terminated_ = {};
    Microseconds warn_at_ = 0;
};

void Launcher::reap() {
    for (int i = 0; i < std::ssize(shared->pool.workers()); i++)
        if (pid_t pid; handles_[i] && GetBackgroundWorkerPid(handles_[i], &pid) == BGWH_STOPPED) {
            pfree(std::exchange(handles_[i], nullptr));
            is_terminated_[i] = false;
            locked([&] { release_tasks(i); });
        }
}

void Launcher::start(int index, const Pool::Worker &worker, const char *name) {
    if (!database_exists(worker.database))
        return locked([&] {
            shared->pool.free_worker(index);
            forget_database(worker.database);
        });
    handles_[index] = pg::in_context(TopMemoryContext, [&] { return start_process(name, index, worker.started_at); });
    if (handles_[index])
        return;
    locked([&] { shared->pool.fail_start(index, pg::now()); });
    if (shared->pool.is_locked_out() && pg::now() > warn_at_) {
        warn_at_ = pg::now() + 60 * core::second;
        ereport(WARNING, errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
                errmsg("could not start a trickle worker for the database with OID %u", worker.database),
                errhint("Increase max_worker_processes."));
    }
}

void Launcher::carry_out_orders() {
    for (int i = 0; i < std::ssize(shared->pool.workers()); i++) {
        const char *name = "worker";
        Pool::Worker worker = locked([&] {
            Pool::Worker &own = shared->pool.workers()[i], seen = own;
            own.order = own.order == WorkerOrder::Start ? WorkerOrder::Stay : own.order;
            if (auto task = std::ranges::find(shared->pool.tasks(), i, &Pool::Task::worker);
                seen.order != WorkerOrder::Stay && (own.is_exclusive || seen.order == WorkerOrder::Stop) &&
                task != shared->pool.tasks().end())
                name = shared->entries[own.task == Pool::nobody ? task - shared->pool.tasks().begin() : own.task]
                           .kind->name;
            if (own.state == Pool::Worker::State::Idle && (own.has_due_task || own.order == WorkerOrder::Leave))
                wake(shared->processes[i]);
            return seen;
        });
        if (worker.order == WorkerOrder::Start) {
            start(i, worker, name);
        } else if (worker.order == WorkerOrder::Stop && !std::exchange(is_terminated_[i], true)) {
            ereport(LOG,
                    errmsg("stopping a slow trickle %s in the database with OID %u, to make room for other work", name,
                           worker.database),
                    errdetail("It runs again once fewer slow tasks do."));
            TerminateBackgroundWorker(handles_[i]);
        }
    }
}

Microseconds Launcher::step() {
    reap();
    if (locked([] { return std::exchange(shared->have_databases_changed, false); }))
        list_databases();
    Microseconds wake_at = never;
    for (const Kind *kind : kinds)
        if (kind->supervise)
            wake_at = std::min(wake_at, kind->supervise());
    wake_at = std::min(wake_at, locked([] { return shared->pool.plan(pg::now()); }));
    carry_out_orders();
    return wake_at;
}

/// The workers of an earlier launcher report to nobody, and nobody collects its jobs.
void dismiss_orphans() {
    for (int i = 0; i < std::ssize(shared->pool.workers()); i++) {
        locked([&] {
            shared->pool.workers()[i].started_at = 0;
            if (pid_t pid = shared->processes[i].pid; pid != 0)
                kill(pid, SIGTERM);
        });
        while (locked([&] { return shared->processes[i].pid; }) != 0)
            pg::sleep_until(pg::now() + 10 * core::millisecond);
        locked([&] { release_tasks(i); });
    }
    locked([] {
        for (int i = 0; i < std::ssize(shared->pool.tasks()); i++)
            if (shared->entries[i].is_job)
                remove_task(i);
        shared->have_databases_changed = true;
    });
}

} // namespace

bool is_in_service(Oid database) {
    return databases_in_service.contains(database);
}

const NameData *name_in_service(Oid database) {
    return is_in_service(database) ? &database_names[databases_in_service.index_of(database)] : nullptr;
}

bool is_surveying() {
    return std::ranges::any_of(open_databases,
                               [](Oid database) { return Task(survey, InvalidOid, database).status().exists; });
}

BackgroundWorkerHandle *start_process(const char *name, Oid argument, uint64 extra) {
    BackgroundWorker process = pg::describe_process(name, "trickle_worker_main");
    process.bgw_main_arg = ObjectIdGetDatum(argument);
    process.bgw_notify_pid = has_pool() ? MyProcPid : 0;
    memcpy(process.bgw_extra, &extra, sizeof extra);
    BackgroundWorkerHandle *handle = nullptr;
    RegisterDynamicBackgroundWorker(&process, &handle);
    return handle;
}

} // namespace trickle::worker

extern "C" PGDLLEXPORT void trickle_launcher_main(Datum) {
    using namespace trickle;
    using namespace trickle::worker;
    locked([] { enter(shared->launcher); });
    pg::connect(InvalidOid);
    dismiss_orphans();
    MemoryContext context = pg::make_context("trickle launcher");
    for (Launcher launcher;; MemoryContextReset(context))
        pg::sleep_until(pg::in_context(context, [&] { return launcher.step(); }));
}
