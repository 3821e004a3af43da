#include "worker/task.hpp"

#include "worker/shared.hpp"
#include "pg/values/values.hpp"
#include "pg/session/roles.hpp"

extern "C" {
#include "catalog/pg_database.h"
}

namespace trickle::worker {

namespace {

/// A task that has been due for longer counts as kept waiting.
constexpr Microseconds longest_wait = core::second;

} // namespace

void add_kind(const Kind &kind) {
    pg::in_context(TopMemoryContext, [&] { kinds.push_back(&kind); });
}

void bring_forward(int index, Microseconds time) {
    Pool::Task &task = shared->pool.tasks()[index];
    if (time >= task.due_at)
        return;
    task.due_at = time;
    if (!task.is_running)
        wake(task.worker == Pool::nobody ? shared->launcher : shared->processes[task.worker]);
}

void request_round(int index, bool is_awaited) {
    Entry &entry = shared->entries[index];
    entry.asked = ++shared->last_number;
    entry.is_awaited |= is_awaited;
    shared->pool.tasks()[index].blocks_worker |= is_awaited && running_task != Pool::nobody;
    Microseconds now = pg::now(), rest = std::max(now, entry.rests_until);
    bring_forward(index, !is_awaited ? rest : entry.failures > 0 ? std::min(rest, now + idle_period) : now);
}

void end_job(int index, Entry::End end) {
    Entry &entry = shared->entries[index];
    entry.end = end;
    shared->pool.tasks()[index].due_at = never;
    if (entry.submitter)
        SetLatch(entry.submitter);
    else
        remove_task(index);
}

void remove_task(int index) {
    discard(shared->entries[index].parcel);
    shared->pool.tasks()[index] = {};
    // Whoever waits for it finds every request answered.
    shared->entries[index] = {.answered = shared->last_number};
}

Oid Task::database() const {
    return OidIsValid(database_) || !kind_->has_database ? database_ : MyDatabaseId;
}

int Task::find() const {
    Oid wanted = database();
    for (int i = 0; i < std::ssize(shared->pool.tasks()); i++)
        if (const Entry &entry = shared->entries[i];
            entry.kind == kind_ && entry.database == wanted && entry.number == number_)
            return i;
    return Pool::nobody;
}

int Task::find_or_add() const {
    int index = find();
    if (index == Pool::nobody &&
        (index = shared->pool.add({.database = database(), .affinity = kind_->affinity})) != Pool::nobody)
        shared->entries[index] = {
            .kind = kind_, .database = database(), .number = number_, .answered = shared->last_number};
    return index;
}

/// Returns the number of the request, or zero if there is no room for the task.
uint64 Task::ask(bool is_awaited) const {
    uint64 request = locked([&]() -> uint64 {
        int index = find_or_add();
        return index == Pool::nobody ? 0 : (request_round(index, is_awaited), shared->entries[index].asked);
    });
    if (request == 0)
        ereport(
            LOG, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
            errmsg("could not start a trickle %s, since there are %d background tasks", kind_->name, Pool::max_tasks));
    return request;
}

void Task::summon() const {
    if (!has_pool()) {
        if (kind_->can_run_alone && !start_process("worker", database(), kinds.index_of(kind_)))
            ereport(LOG, errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
                    errmsg("could not start a trickle %s", kind_->name), errhint("Increase max_worker_processes."));
        return;
    }
    // Writers come here at each commit, and mostly find a round asked for that has yet to begin, and so will see
    // theirs.
    pg_memory_barrier();
    if (int index = find(); index == Pool::nobody || shared->entries[index].asked <= shared->entries[index].begun)
        ask(false);
}

void Task::summon_by(Microseconds time) const {
    if (has_pool())
        locked([&] {
            if (int index = find_or_add(); index != Pool::nobody)
                bring_forward(index, time);
        });
}

template <class IsOver>
bool Task::wait(Microseconds deadline, IsOver is_over) const {
    int index = has_pool() ? locked([&] { return find(); }, LW_SHARED) : Pool::nobody;
    auto milliseconds_left = [&] { return std::min(deadline - pg::now(), idle_period) / core::millisecond + 1; };
    if (index == Pool::nobody) {
        pg_usleep(std::max<int64>(0, milliseconds_left()) * core::millisecond);
        CHECK_FOR_INTERRUPTS();
        return false;
    }
    bool over = false;
    while (!(over = locked([&] { return is_over(shared->entries[index]); }, LW_SHARED)) && pg::now() < deadline)
        ConditionVariableTimedSleep(&shared->round_ended[index], milliseconds_left(), PG_WAIT_EXTENSION);
    ConditionVariableCancelSleep();
    return over;
}

bool Task::await_round(Microseconds deadline) const {
    uint64 request = has_pool() ? ask(true) : 0;
    return request != 0 &&
           (!status().exists || wait(deadline, [&](const Entry &entry) { return entry.answered >= request; }));
}

void Task::await_news(uint64 known_count, Microseconds deadline) const {
    wait(deadline, [&](const Entry &entry) { return entry.news_count != known_count; });
}

void Task::restart() const {
    auto own_pid = [&] {
        int index = find(), worker = index == Pool::nobody ? index : shared->pool.tasks()[index].worker;
        return worker == Pool::nobody ? 0 : shared->processes[worker].pid;
    };
    pid_t pid = has_pool() ? locked(own_pid, LW_SHARED) : 0;
    if (pid != 0)
        kill(pid, SIGTERM);
    while (pid != 0 && locked(own_pid, LW_SHARED) == pid) {
        pg_usleep(core::millisecond);
        CHECK_FOR_INTERRUPTS();
    }
}

Task::Status Task::status() const {
    auto read = [&]() -> Status {
        int index = find();
        if (index == Pool::nobody)
            return {};
        const Entry &entry = shared->entries[index];
        const Pool::Task &task = shared->pool.tasks()[index];
        bool is_placed = task.worker != Pool::nobody,
             has_process = is_placed && shared->processes[task.worker].pid != 0;
        return {true,
                has_process || ((is_placed || task.due_at > pg::now() - longest_wait) && !is_locked_out()),
                is_placed || entry.end != Entry::End::None,
                has_process ? entry.notes : Notes{},
                entry.progress,
                entry.news_count};
    };
    return has_pool() ? locked(read, LW_SHARED) : Status{};
}

bool Task::submit(std::string_view request, Oid role, core::Pace pace) const {
    return add_job(request, role, pace, MyLatch);
}

void Task::post(std::string_view request) const {
    if (has_pool())
        add_job(request, InvalidOid, core::Pace::Quick, nullptr);
}

bool Task::add_job(std::string_view request, Oid role, core::Pace pace, Latch *submitter) const {
    Parcel parcel = request.empty() ? 0 : pack(request);
    bool has_room = locked([&] {
        int index = find() == Pool::nobody ? find_or_add() : Pool::nobody;
        if (index == Pool::nobody)
            return false;
        Entry &entry = shared->entries[index];
        entry.is_job = true;
        entry.submitter = submitter;
        entry.parcel = parcel;
        shared->pool.tasks()[index].role = role;
        shared->pool.tasks()[index].pace = pace;
        return request_round(index, false), true;
    });
    if (!has_room)
        discard(parcel);
    return has_room;
}

std::optional<Task::Result> Task::collect() const {
    Result result = {};
    Parcel parcel = 0;
    Entry::End end = locked([&] {
        int index = find();
        Entry::End found = index == Pool::nobody ? Entry::End::Died : shared->entries[index].end;
        if (index != Pool::nobody && found != Entry::End::None) {
            result.pace = shared->pool.tasks()[index].pace;
            parcel = std::exchange(shared->entries[index].parcel, 0);
            remove_task(index);
        }
        return found;
    });
    std::string_view answer = unpack(parcel);
    result.answer = end == Entry::End::Answered ? std::optional(answer) : std::nullopt;
    result.was_stopped = end == Entry::End::Stopped;
    return end == Entry::End::None ? std::nullopt : std::optional(result);
}

void Task::abandon() const {
    locked([&] {
        if (int index = find(); index != Pool::nobody && shared->pool.tasks()[index].is_running)
            shared->entries[index].submitter = nullptr;
        else if (index != Pool::nobody)
            remove_task(index);
    });
}

void publish(const Notes &notes) {
    locked([&] { shared->entries[running_task].notes = notes; });
}

void show_progress() {
    shared->entries[running_task].progress++;
}

bool is_wanted_elsewhere() {
    return running_task != Pool::nobody && shared->pool.is_full();
}

bool has_pool() {
    return shared != nullptr;
}

void require_pool(const char *who) {
    if (!has_pool())
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("%s need background workers, which are not loaded", who),
                errhint("Add trickle to shared_preload_libraries, and restart the server."));
}

bool is_locked_out() {
    return has_pool() && (shared->launcher.pid == 0 || shared->pool.is_locked_out());
}

bool stays_locked_out() {
    for (int tenths = 0; tenths < 30 && is_locked_out(); tenths++) {
        CHECK_FOR_INTERRUPTS();
        pg_usleep(100'000);
    }
    return is_locked_out();
}

void wake_launcher() {
    wake(shared->launcher);
}

bool is_crowded() {
    return shared->pool.is_crowded(pg::now());
}

bool terminate_if_running(pid_t pid, const char *kind) {
    return has_pool() && locked(
                             [&] {
                                 for (int i = 0; const Pool::Worker &worker : shared->pool.workers())
                                     if (shared->processes[i++].pid == pid && worker.task != Pool::nobody &&
                                         strcmp(shared->entries[worker.task].kind->name, kind) == 0)
                                         return kill(pid, SIGTERM), true;
                                 return false;
                             },
                             LW_SHARED);
}

std::optional<Absence> absence() {
    if (!has_pool())
        return Absence{"the scheduler is not loaded",
                       "Add trickle to shared_preload_libraries, and restart the server."};
    if (!enabled)
        return Absence{"the scheduler is switched off", "Set trickle.enabled to on, and reload the configuration."};
    if (pg::form_of<FormData_pg_database>(SearchSysCacheCopy1(DATABASEOID, ObjectIdGetDatum(MyDatabaseId)))
            .datistemplate)
        return Absence{"this database is a template", "Schedules take effect in the databases that are made from it."};
    return std::nullopt;
}

/// Those of the current database, and those of none.
TRICKLE_SQL_FUNCTION(trickle_tasks) {
    struct Seen {
        Entry entry;
        Pool::Task task;
        pid_t pid = 0;
        Microseconds running_for = 0;
    };
    pg::Vector<Seen> all;
    auto see = [&](const Entry &entry, const Pool::Task &task) {
        Seen &seen = all.push_back({entry, task});
        seen.pid = task.worker == Pool::nobody ? 0 : shared->processes[task.worker].pid;
        seen.running_for = task.is_running ? pg::now() - shared->pool.workers()[task.worker].since : 0;
    };
    if (has_pool())
        locked(
            [&] {
                for (int i = 0; const Pool::Task &task : shared->pool.tasks())
                    if (const Entry &entry = shared->entries[i++];
                        task.is_used && entry.end == Entry::End::None &&
                        (task.database == MyDatabaseId || task.database == InvalidOid))
                        see(entry, task);
            },
            LW_SHARED);
    InitMaterializedSRF(fcinfo, 0);
    for (const auto &[entry, task, pid, running_for] : all) {
        // Only a refresh has a role, and its number is its table.
        bool shows_table = OidIsValid(task.role) &&
                           (has_privs_of_role(GetUserId(), task.role) || pg::has_admin_role(pg::AdminRole::Viewer));
        bool is_slow = task.affinity != core::Affinity::Exclusive &&
                       (task.pace != core::Pace::Quick || running_for > Pool::slow_after);
        bool is_waiting = !task.is_running && task.due_at <= pg::now();
        pg::return_row(
            fcinfo,
            {CStringGetTextDatum(entry.kind->name), shows_table ? pg::NullableValue(entry.number) : std::nullopt,
             CStringGetTextDatum(task.is_running ? "RUNNING"
                                 : is_waiting    ? "WAITING"
                                                 : "IDLE"),
             pid != 0 ? pg::NullableValue(Int32GetDatum(pid)) : std::nullopt,
             is_waiting ? pg::NullableValue(TimestampTzGetDatum(task.due_at - pg::unix_time(0))) : std::nullopt,
             BoolGetDatum(is_slow)});
    }
    return 0;
}

} // namespace trickle::worker
