#include "scheduler/pool.hpp"

#include "scheduler/job.hpp"

namespace trickle::scheduler {

namespace {

using Status = Mailbox::Status;

/// The server has few slots for background workers, and parallel queries need them too.
constexpr core::Microseconds spare_worker_patience = 10 * core::second;
constexpr core::Microseconds first_worker_patience = 600 * core::second;

} // namespace

Pool::Pool(Database &database, int slot) : database_(database), slot_(slot) {}

void Pool::collect(core::Agenda &agenda) {
    for (int i = 0; i < max_workers_limit; i++) {
        Worker &worker = workers_[i];
        if (worker.process == nullptr)
            continue;
        bool is_gone = has_ended(worker.process);
        Mailbox seen = with_mutex([&] { return database_.mailboxes[i]; });
        if (OidIsValid(worker.table) && (is_gone || seen.status == Status::Finished)) {
            agenda.finish(std::exchange(worker.table, InvalidOid),
                          seen.status == Status::Finished ? seen.outcome : core::Agenda::Outcome::Failed, now());
            worker.idle_since = now();
        }
        if (is_gone)
            pfree(std::exchange(worker.process, nullptr));
    }
}

bool Pool::is_idle() const {
    return std::none_of(workers_.begin(), workers_.end(),
                        [](const Worker &worker) { return OidIsValid(worker.table); });
}

std::optional<int> Pool::free_worker() {
    for (int i = 0; i < max_workers; i++)
        if (workers_[i].process && !OidIsValid(workers_[i].table))
            return i;
    for (int i = 0; i < max_workers; i++) {
        if (workers_[i].process)
            continue;
        uint32 ticket = with_mutex([&] {
            database_.mailboxes[i].status = Status::Idle;
            return database_.mailboxes[i].ticket = ++shared->last_ticket;
        });
        workers_[i] = {start_process("worker", {MyDatabaseId, slot_, i, ticket}), InvalidOid, now()};
        return workers_[i].process ? std::optional(i) : std::nullopt;
    }
    return std::nullopt;
}

void Pool::assign(int worker, Oid table) {
    Mailbox &mailbox = database_.mailboxes[worker];
    workers_[worker].table = table;
    with_mutex([&] {
        mailbox.table = table;
        mailbox.status = Status::Assigned;
    });
    wake(mailbox.worker);
}

void Pool::dismiss(int worker) {
    TerminateBackgroundWorker(workers_[worker].process);
    pfree(workers_[worker].process);
    workers_[worker] = {};
}

core::Microseconds Pool::trim() {
    core::Microseconds next = core::Agenda::never;
    for (int i = 0; i < max_workers_limit; i++) {
        if (workers_[i].process == nullptr || OidIsValid(workers_[i].table))
            continue;
        core::Microseconds until = workers_[i].idle_since + (i == 0 ? first_worker_patience : spare_worker_patience);
        if (i >= max_workers || until <= now())
            dismiss(i);
        else
            next = std::min(next, until);
    }
    return next;
}

void Pool::dismiss_all() {
    for (int i = 0; i < max_workers_limit; i++)
        if (workers_[i].process)
            dismiss(i);
}

} // namespace trickle::scheduler

extern "C" PGDLLEXPORT void trickle_worker_main(Datum) {
    using namespace trickle;
    using namespace trickle::scheduler;
    Assignment assignment = own_assignment();
    Database &database = shared->databases()[assignment.slot];
    Mailbox &mailbox = database.mailboxes[assignment.mailbox];
    auto read_mailbox = [&] { return with_mutex([&] { return mailbox; }); };
    if (read_mailbox().ticket != assignment.ticket)
        return;
    enter(mailbox.worker);
    pg::connect(assignment.database);

    for (Mailbox seen; (seen = read_mailbox()).ticket == assignment.ticket; pg::sleep_until(core::Agenda::never)) {
        if (seen.status != Status::Assigned) {
            pgstat_report_stat(false);
            continue;
        }
        core::Agenda::Outcome outcome = run_job(seen.table);
        with_mutex([&] {
            if (mailbox.ticket == assignment.ticket) {
                mailbox.outcome = outcome;
                mailbox.status = Status::Finished;
            }
        });
        wake(database.scheduler);
        // The job's own waits may have swallowed a wake-up.
        SetLatch(MyLatch);
    }
}
