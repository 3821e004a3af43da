#include "scheduler/routers.hpp"

#include "feed/consumers/route.hpp"
#include "pg/fence.hpp"

namespace trickle::scheduler {

namespace {

/// The answer is the concerned tables, or one invalid OID if any may be.
worker::Round route(const worker::Run &run) {
    MemoryContext context = CurrentMemoryContext;
    pg::Vector<Oid> concerned;
    if (pg::try_transaction([&] {
            pg::Vector<Oid> found =
                pg::is_usable() ? feed::route_changes(run.number, !run.request.empty()) : pg::Vector<Oid>();
            concerned = pg::in_context(context, [&] { return found.copy(); });
        }))
        concerned = {InvalidOid};
    announce_job_done();
    return {.answer = {reinterpret_cast<const char *>(concerned.begin()), concerned.span().size_bytes()}};
}

} // namespace

const worker::Kind routing = {.name = "route", .run = route};

void Router::start(Oid database) {
    started_at = pg::now();
    is_running = worker::Task(routing, source, database).submit(adopts ? "adopt" : "", owner, core::Pace::Quick);
    has_changes = !is_running;
    adopts &= !is_running;
    // The pool has no room, and will have soon.
    started_at += is_running ? 0 : 10 * core::millisecond;
}

bool Router::collect(Oid database, const Timetable &timetable, core::Agenda &agenda) {
    std::optional<worker::Task::Result> result =
        is_running ? worker::Task(routing, source, database).collect() : std::nullopt;
    if (!result)
        return false;
    is_running = false;
    pg::Vector<Oid> concerned;
    for (std::string_view rest = result->answer.value_or(""); rest.size() >= sizeof(Oid);
         rest.remove_prefix(sizeof(Oid)))
        memcpy(&concerned.push_back(InvalidOid), rest.data(), sizeof(Oid));
    bool has_failed = !result->answer || concerned.contains(InvalidOid);
    adopts |= has_failed;
    for (int i = 0; i < timetable.tables.size() && (has_failed || !concerned.empty()); i++)
        if (has_failed ? timetable.routed[i].contains(source)
                       : std::ranges::binary_search(concerned, timetable.tables[i].id))
            agenda.mark_changed(i);
    return true;
}

pg::Vector<Router> routers_for(const Timetable &timetable, const pg::Vector<Router> &previous) {
    pg::Vector<Router> routers;
    for (const Router &old : previous)
        if (old.is_running)
            routers.push_back({.source = old.source, .owner = old.owner, .period = core::second, .is_running = true});
    for (int i = 0; i < timetable.tables.size(); i++)
        for (Oid source : timetable.routed[i]) {
            const core::Agenda::Table &table = timetable.tables[i];
            Router *router = std::ranges::find(routers, source, &Router::source);
            if (router == routers.end())
                router = &routers.push_back({source, table.owner, core::second});
            if (table.schedule.kind == core::Schedule::Kind::Lag)
                router->period = std::min(router->period, table.schedule.lag / 10);
        }
    return routers;
}

} // namespace trickle::scheduler
