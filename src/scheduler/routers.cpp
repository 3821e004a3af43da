#include "scheduler/routers.hpp"

#include "feed/consumers/route.hpp"
#include "pg/fence.hpp"
#include "pg/values/packing.hpp"

namespace trickle::scheduler {

namespace {

/// The answer is whether there are stragglers, and then the concerned tables. It is empty if any may be concerned.
worker::Round route(const worker::Run &run) {
    MemoryContext context = CurrentMemoryContext;
    pg::Packer answer;
    ErrorData *error = pg::try_transaction([&] {
        feed::Routing found = pg::is_usable() ? feed::route_changes(run.number, !run.request.empty()) : feed::Routing{};
        pg::in_context(context, [&] {
            answer << int64{found.has_stragglers};
            for (Oid table : found.concerned)
                answer << int64{table};
        });
    });
    announce_job_done();
    return {.answer = error ? "" : answer.bytes()};
}

} // namespace

const worker::Kind routing = {.name = "route", .run = route};

core::Microseconds Router::due_at() const {
    if (is_running || (!has_changes && !has_stragglers))
        return worker::never;
    return std::max(started_at + period, has_changes ? 0 : settles_at);
}

void Router::note_refresh() {
    // On a busy source the next change comes sooner, and saves this round.
    constexpr core::Microseconds delay = 100 * core::millisecond;
    settles_at = std::min(settles_at, pg::now() + delay);
}

void Router::start(Oid database) {
    started_at = pg::now();
    settles_at = worker::never;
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
    pg::Unpacker in(result->answer.value_or(""));
    bool has_failed = in.at_end();
    has_stragglers = !has_failed && in.number() != 0;
    pg::Vector<Oid> concerned;
    while (!in.at_end())
        concerned.push_back(static_cast<Oid>(in.number()));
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
