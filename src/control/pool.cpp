#include "control/pool.hpp"

#include "pg/catalog.hpp"
#include "pg/fence.hpp"
#include "scheduler/process.hpp"

extern "C" {
#include "catalog/pg_database.h"
}

namespace trickle::control {

namespace {

constexpr int max_handlers_of_database = 4;
/// Most jobs are over by then, and need no other process.
constexpr long patience_milliseconds = 50;
constexpr core::Microseconds idle_life = 30 * core::second;

bool is_open_database(Oid oid) {
    bool is_open = false;
    pg::in_transaction([&] {
        HeapTuple tuple = SearchSysCacheCopy1(DATABASEOID, ObjectIdGetDatum(oid));
        is_open = tuple && pg::form_of<FormData_pg_database>(tuple).datallowconn;
    });
    return is_open;
}

} // namespace

void Pool::dismiss(Handler &handler) {
    if (dsm_segment *segment = std::exchange(handler.segment, nullptr))
        dsm_detach(segment);
    handler.job.reset();
}

void Pool::dismiss_all() {
    std::ranges::for_each(handlers_, dismiss);
}

void Pool::advance(Handler &handler, HttpServer &server) {
    const Job job = *handler.job;
    shm_mq_result result = handler.is_job_sent
                               ? SHM_MQ_SUCCESS
                               : shm_mq_send(handler.jobs, job.message.size(), job.message.data(), true, true);
    Size size = 0;
    void *answer = nullptr;
    if ((handler.is_job_sent = result == SHM_MQ_SUCCESS))
        result = shm_mq_receive(handler.answers, &size, &answer, true);
    if (result == SHM_MQ_WOULD_BLOCK)
        return;
    auto outcome = result == SHM_MQ_SUCCESS ? HttpServer::Outcome::Answered : HttpServer::Outcome::Unavailable;
    pg::call_core([&] { server.finish(job.id, outcome, {static_cast<const char *>(answer), size}); });
    handler.job.reset();
    handler.idle_since = pg::now();
    if (result != SHM_MQ_SUCCESS)
        dismiss(handler);
}

void Pool::collect(HttpServer &server) {
    for (Handler &handler : handlers_) {
        bool has_ended = handler.process && scheduler::has_ended(handler.process);
        if (handler.job)
            advance(handler, server);
        if (!handler.job && (has_ended || pg::now() > handler.idle_since + idle_life))
            dismiss(handler);
        if (has_ended && !handler.job) {
            pfree(handler.process);
            MemoryContextDelete(std::exchange(handler, {}).context);
        }
    }
}

/// Null if there is no room.
Pool::Handler *Pool::start(Oid database) {
    Handler *handler = std::ranges::find(handlers_, nullptr, &Handler::process);
    if (pg::now() < next_start_)
        return nullptr;
    if (handler != handlers_.end()) {
        MemoryContext context = pg::make_context("trickle http handler", TopMemoryContext);
        pg::in_context(context, [&] {
            *handler = {.database = database,
                        .segment = dsm_create(2 * handler_queue_size, 0),
                        .context = context,
                        .idle_since = pg::now()};
            auto *memory = static_cast<char *>(dsm_segment_address(handler->segment));
            shm_mq *jobs = shm_mq_create(memory, handler_queue_size),
                   *answers = shm_mq_create(memory + handler_queue_size, handler_queue_size);
            shm_mq_set_sender(jobs, MyProc);
            shm_mq_set_receiver(answers, MyProc);
            handler->process =
                scheduler::start_process("handler", {database, static_cast<int>(handler - handlers_.begin()), 0,
                                                     dsm_segment_handle(handler->segment)});
            handler->jobs = shm_mq_attach(jobs, handler->segment, handler->process);
            handler->answers = shm_mq_attach(answers, handler->segment, handler->process);
        });
        if (handler->process)
            return handler;
        dismiss(*handler);
        MemoryContextDelete(std::exchange(*handler, {}).context);
    }
    for (Handler &other : handlers_)
        if (other.database != database && !other.job)
            dismiss(other);
    next_start_ = pg::now() + patience_milliseconds * core::millisecond;
    return nullptr;
}

/// Null if it has to wait.
Pool::Handler *Pool::handler_for(const Job &job) {
    Handler *idle = nullptr;
    int count = 0, slow = 0;
    for (Handler &handler : handlers_)
        if (handler.segment && handler.database == job.database) {
            count++;
            slow += handler.job && handler.job->may_be_slow;
            // Always the same one, so that the others can end.
            idle = idle || handler.job ? idle : &handler;
        }
    if (idle && (!job.may_be_slow || slow == 0 || count - slow > 1))
        return idle;
    bool is_worth_another =
        count == 0 || (count < max_handlers_of_database && job.waited_milliseconds >= patience_milliseconds);
    Handler *started = is_worth_another ? start(job.database) : nullptr;
    return started && (!job.may_be_slow || slow == 0 || count > slow) ? started : nullptr;
}

long Pool::assign(HttpServer &server) {
    long timeout = 1000;
    for (const Job &job : pg::call_core([&] { return server.waiting_jobs(); })) {
        bool is_served = std::ranges::any_of(
            handlers_, [&](const Handler &each) { return each.segment && each.database == job.database; });
        if (!is_served && !is_open_database(job.database)) {
            pg::call_core([&] { server.finish(job.id, HttpServer::Outcome::NoDatabase, {}); });
            timeout = 0;
        } else if (Handler *handler = handler_for(job)) {
            server.start(job.id);
            handler->job = job;
            handler->is_job_sent = false;
            advance(*handler, server);
            timeout = handler->job ? timeout : 0;
        } else {
            timeout = std::min(timeout, patience_milliseconds / 2);
        }
    }
    return timeout;
}

} // namespace trickle::control
