// How backends keep the scheduler informed.
#include "feed/capture/pending.hpp"
#include "pg/ddl/events.hpp"
#include "pg/ddl/version.hpp"
#include "scheduler/scheduler.hpp"
#include "scheduler/shared.hpp"
#include "scheduler/timetable.hpp"
#include "table/definition/restore.hpp"
#include "pg/session/locks.hpp"
#include "scheduler/routers.hpp"
#include "table/definition/guard.hpp"

namespace trickle::scheduler {

namespace {

bool has_run_ddl = false;

void announce_changed_sources(std::span<const Oid> sources) {
    Database *database = find_database(MyDatabaseId);
    bool is_new = false;
    for (Oid source : database ? sources : std::span<const Oid>())
        is_new |= database->changed.set(source);
    if (is_new)
        database->announce();
}

void announce_ddl(XactEvent event, void *) {
    if (Database *database =
            event == XACT_EVENT_COMMIT && std::exchange(has_run_ddl, false) ? find_database(MyDatabaseId) : nullptr)
        pg_atomic_write_u32(&database->has_had_ddl, 1);
}

/// What a cascade will reach is not known until it waits for it.
void announce_cascade(Node *statement) {
    if (IsA(statement, DropOwnedStmt) ||
        (IsA(statement, DropStmt) && castNode(DropStmt, statement)->behavior == DROP_CASCADE))
        pg::lock(pg::Lock::Impatient, InvalidOid, ShareLock);
}

void survey_tables() {
    std::optional<worker::Absence> absent = worker::absence();
    send_timetable(absent && worker::enabled ? std::string_view() : Timetable::read_and_pack());
    // What an upgrade may have left undone.
    if (find_database(MyDatabaseId) == nullptr)
        pg::report_other_version(WARNING);
    if (pg::is_usable())
        table::guard_all();
}

} // namespace

const worker::Kind refreshing = {.name = "refresh", .run = run_job, .survey = survey_tables, .supervise = schedule_all};

void install() {
    if (!process_shared_preload_libraries_in_progress)
        return;
    request_shared_memory();
    worker::add_kind(refreshing);
    worker::add_kind(routing);
    feed::add_commit_listener(announce_changed_sources);
    RegisterXactCallback(announce_ddl, nullptr);
    pg::on_ddl(pg::Event::Start, {}, announce_cascade);
    pg::on_ddl(pg::Event::End, {}, [](Node *) { has_run_ddl = true; });
}

void request_recheck() {
    if (Database *database = find_database(MyDatabaseId)) {
        pg_atomic_write_u32(&database->recheck, 1);
        database->announce();
    }
}

} // namespace trickle::scheduler
