#include "control/shared.hpp"

#include "control/access_token.hpp"
#include "control/settings.hpp"
#include "live/signals.hpp"
#include "pg/catalog.hpp"
#include "pg/process.hpp"
#include "scheduler/hooks.hpp"

namespace trickle::control {

namespace {

core::Microseconds keep_front_running() {
    static core::Microseconds next_try = 0;
    if (http_settings.port == 0)
        return core::Agenda::never;
    if (pg::now() < next_try)
        return next_try;
    if (scheduler::with_mutex([] { return http_shared->front.pid; }) == 0 &&
        !pg::start_for_database("http", InvalidOid))
        scheduler::with_mutex([] {
            strlcpy(http_shared->problem.data(), "max_worker_processes has no room for it",
                    http_shared->problem.size());
        });
    return next_try = pg::now() + core::second;
}

pg::Vector<pid_t> handlers_in(Oid database) {
    pg::Vector<pid_t> found;
    for (const auto &handler : http_shared->handlers)
        if (pid_t pid = scheduler::with_mutex([&] { return handler.database == database ? handler.process.pid : 0; });
            pid != 0)
            found.push_back(pid);
    return found;
}

} // namespace

void install() {
    if (!process_shared_preload_libraries_in_progress)
        return;
    pg::request_shared_area({"trickle http", [] { return sizeof(HttpShared); },
                             [](void *memory, bool) { http_shared = static_cast<HttpShared *>(memory); }});
    scheduler::tenant = {keep_front_running, [](Oid database) { return !handlers_in(database).empty(); },
                         [](Oid database) {
                             for (pid_t pid : handlers_in(database))
                                 kill(pid, SIGTERM);
                         }};
    live::news_listener = [] { scheduler::wake(http_shared->front); };
    scheduler::add_summoner([] {
        if (pg::hold_extension() && has_access_tokens())
            enlist_database();
    });
}

void enlist_database() {
    if (http_shared)
        scheduler::with_mutex([] {
            auto &all = http_shared->databases;
            Oid *own = std::find(all.begin(), all.end() - 1, MyDatabaseId);
            std::rotate(all.begin(), own, own + 1);
            all[0] = MyDatabaseId;
        });
}

} // namespace trickle::control
