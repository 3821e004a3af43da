#include "control/server/jobs.hpp"

#include "control/server/shared.hpp"
#include "pg/fence.hpp"
#include "pg/values/values.hpp"

extern "C" {
#include "catalog/pg_database.h"
}

namespace trickle::control {

namespace {

/// Long actions take at most two of the slow places.
constexpr int max_jobs = 16, max_slow_jobs_of_database = 3, max_quick_jobs_of_database = 2;
/// Most jobs are over by then, and need no other worker.
constexpr long patience_milliseconds = 50;
constexpr core::Microseconds max_wait_for_worker = 10 * core::second;

bool is_open_database(Oid oid) {
    bool is_open = false;
    pg::in_transaction([&] {
        HeapTuple tuple = SearchSysCacheCopy1(DATABASEOID, ObjectIdGetDatum(oid));
        is_open = tuple && pg::form_of<FormData_pg_database>(tuple).datallowconn;
    });
    return is_open;
}

} // namespace

void Jobs::abandon_all() {
    submitted_.keep_if([](const Submitted &each) { return each.task.abandon(), false; });
}

void Jobs::collect(HttpServer &server) {
    submitted_.keep_if([&](const Submitted &each) {
        std::optional<worker::Task::Result> result = each.task.collect();
        if (!result && !each.job.is_long && pg::now() > each.queued_at + max_wait_for_worker &&
            !each.task.status().is_placed) {
            each.task.abandon();
            result = worker::Task::Result{};
        }
        if (result)
            pg::call_core([&] {
                server.finish(each.job.id,
                              result->answer ? HttpServer::Outcome::Answered : HttpServer::Outcome::Unavailable,
                              result->answer.value_or(""));
            });
        return !result;
    });
}

bool Jobs::may_submit(const Job &job) const {
    auto alike = std::ranges::count_if(submitted_, [&](const Submitted &each) {
        return each.job.database == job.database && each.job.may_be_slow == job.may_be_slow;
    });
    return submitted_.size() < max_jobs &&
           (alike == 0 || (job.waited_milliseconds >= patience_milliseconds &&
                           alike < (job.may_be_slow ? max_slow_jobs_of_database : max_quick_jobs_of_database)));
}

long Jobs::submit(HttpServer &server) {
    long timeout = 1000;
    for (const Job &job : pg::call_core([&] { return server.waiting_jobs(); })) {
        worker::Task task(answering, ++last_number_, job.database);
        bool has_room = may_submit(job);
        if (has_room && !is_open_database(job.database)) {
            pg::call_core([&] { server.finish(job.id, HttpServer::Outcome::NoDatabase, {}); });
            timeout = 0;
        } else if (has_room &&
                   task.submit(job.message, InvalidOid, job.is_long ? core::Pace::VerySlow : core::Pace::Quick)) {
            server.start(job.id);
            pg::in_context(TopMemoryContext, [&] { submitted_.push_back({job, task}); });
        } else {
            timeout = std::min(timeout, patience_milliseconds / 2);
        }
    }
    return timeout;
}

} // namespace trickle::control
