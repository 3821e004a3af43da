// Background work. All of it is tasks, which one pool of workers runs a round at a time; see README.md.
#pragma once

#include "core/scheduling/pool.hpp"
#include "pg/session/process.hpp"
#include "pg/memory.hpp"

namespace trickle::worker {

using core::Microseconds;
inline constexpr Microseconds never = core::Pool::never;

/// trickle.enabled
inline bool enabled = true;

/// What a task has published for those who wait on it. It is zeros once the task has lost its state.
using Notes = std::array<uint64, 2>;

/// What a round is given. It runs outside any transaction, in a memory context that is reset after it.
struct Run {
    Oid number;
    /// Someone has asked for this round, rather than its time having come.
    bool is_summoned;
    /// And is waiting for it.
    bool is_awaited;
    /// Of a job.
    std::string_view request;
    /// It lasts for as long as the task stays with this worker, as does what `state_pointer` points to.
    MemoryContext context;
    void *&state_pointer;

    /// Made in that context at the first call.
    template <class State, class... Arguments>
    State &state(Arguments... arguments) const {
        if (state_pointer == nullptr)
            state_pointer = pg::in_context(context, [&] { return pg::make<State>(arguments...); });
        return *static_cast<State *>(state_pointer);
    }
};

/// For what wakes nobody, such as DDL, a service looks this often.
inline constexpr Microseconds idle_period = 500 * core::millisecond;

/// What a round has come to.
struct Round {
    /// When it is due if nobody summons it. Empty ends the task.
    std::optional<Microseconds> again_at = {};
    /// That summons the tasks that follow this kind.
    bool has_news = false;
    /// Of a job.
    std::string_view answer = {};
    /// It knows of no work, so its next look can wait if its worker is wanted elsewhere.
    bool is_idle = false;

    static Round idle(bool has_news = false) { return {pg::now() + idle_period, has_news, {}, true}; }
    static Round after(Microseconds time, bool has_news = false) { return {pg::now() + time, has_news}; }
};

struct Kind {
    const char *name;
    /// An error that it lets out ends the worker, and the task is tried again.
    Round (*run)(const Run &run);
    core::Affinity affinity = core::Affinity::None;
    /// Called in a transaction when a database is surveyed, to summon the tasks that it needs.
    void (*survey)() = nullptr;
    /// Called in the launcher, each time that it wakes. Returns when to come back.
    Microseconds (*supervise)() = nullptr;
    const Kind *follows = nullptr;
    /// By default a round yields to any lock that it meets rather than hold up others, and a commit that is lost in a
    /// crash is simply done again.
    const char *lock_timeout = "200ms";
    bool commits_synchronously = false;
    bool has_database = true;
    /// If the library is not preloaded, it gets a process of its own for a few rounds.
    bool can_run_alone = false;
};

/// Call it when the library is loaded.
void add_kind(const Kind &kind);

/// The name of a task, which exists from when it is summoned until a round ends it. Nothing here raises, short of a
/// cancel, but for the functions of jobs.
class Task {
  public:
    /// By default, that of the current database.
    constexpr explicit Task(const Kind &kind, Oid number = InvalidOid, Oid database = InvalidOid)
        : kind_(&kind), number_(number), database_(database) {}

    /// Has it do a round soon. A stream of calls gets a round every few milliseconds.
    void summon() const;
    void summon_at_commit() const;
    /// Has it do a round by then.
    void summon_by(Microseconds time) const;
    /// Has it do a round at once, and waits for that. False if the deadline came first.
    bool await_round(Microseconds deadline) const;
    /// Terminates its worker, and returns once that has gone. The task starts afresh.
    void restart() const;

    struct Status {
        bool exists = false;
        /// It exists, and has not been kept waiting for a worker.
        bool is_served = false;
        /// It has a worker, or has ended.
        bool is_placed = false;
        Notes notes = {};
        /// Counts the calls of show_progress().
        uint32 progress = 0;
        /// Counts the rounds that had news.
        uint64 news_count = 0;
    };
    Status status() const;
    void await_news(uint64 known_count, Microseconds deadline) const;

    // A job is a task of one round, whose end sets the latch of the process that submitted it.

    /// `role` is whose work it is. Returns false if there is no room.
    bool submit(std::string_view request, Oid role, core::Pace pace) const;

    /// Submits a quick job that nobody will collect. It is dropped if there is no pool or no room.
    void post(std::string_view request) const;

    struct Result {
        /// Empty if its worker ended first.
        std::optional<std::string_view> answer;
        core::Pace pace;
        /// That was to make room.
        bool was_stopped;
    };
    /// Empty until it has ended.
    std::optional<Result> collect() const;
    /// Nobody will collect it.
    void abandon() const;

  private:
    Oid database() const;
    int find() const;
    int find_or_add() const;
    uint64 ask(bool is_awaited) const;
    bool add_job(std::string_view request, Oid role, core::Pace pace, Latch *submitter) const;
    template <class IsOver>
    bool wait(Microseconds deadline, IsOver is_over) const;

    const Kind *kind_;
    Oid number_;
    Oid database_;
};

// For a round.

void publish(const Notes &notes);
void show_progress();
/// Whether other tasks are waiting for a worker.
bool is_wanted_elsewhere();

/// Has each kind look which tasks this database needs, once the transaction has committed.
void survey_at_commit();

/// Whether the library is preloaded, without which there is no pool.
bool has_pool();
/// Raises if not. `who` is a plural, such as "streams".
void require_pool(const char *who);
/// Whether the pool has no worker, and the server no room for one.
bool is_locked_out();
/// The same, but waits out the moment after a restart in which there is no launcher.
bool stays_locked_out();
/// Whether databases have lately had to take turns.
bool is_crowded();
/// Terminates the process if it is a worker that is running a task of this name. Returns whether it was.
bool terminate_if_running(pid_t pid, const char *kind);

struct Absence {
    const char *reason;
    const char *hint;
};

/// Why no schedule takes effect in this database, if none does.
std::optional<Absence> absence();
/// So that each kind is supervised.
void wake_launcher();
/// For the launcher: false once the database has been dropped, or made a template.
bool is_in_service(Oid database);
/// For the launcher: its name as of now. Null if it is not in service.
const NameData *name_in_service(Oid database);
/// For the launcher: whether any database has a survey due or running.
bool is_surveying();

/// With the library preloaded, this asks for shared memory and registers the launcher.
void install();

} // namespace trickle::worker
