#include "scheduler/service.hpp"

#include "scheduler/process.hpp"

namespace trickle::scheduler {

/// Guarded by the shared mutex.
struct Post {
    /// Invalid while it is free.
    Oid database;
    char role[16];
    Oid number;
    Presence process;
    core::Microseconds started_at;
    /// Requests are numbered. A round answers those made before it began.
    uint64 asked;
    uint64 answered;
    /// Someone is waiting for the next round.
    bool is_urgent;
    /// Until it sleeps for a request again, one that is not urgent need not wake it.
    bool is_idle;
    uint64 settled_on;
    uint64 news_count;
    ConditionVariable round_ended;
};

namespace {

constexpr core::Microseconds service_restart_delay = core::second;
/// For what wakes nobody, such as a prepared transaction or a change in the WAL.
constexpr core::Microseconds idle_period = 500 * core::millisecond;
/// A stream of commits is dealt with in rounds of many.
constexpr core::Microseconds pause_between_rounds = 10 * core::millisecond;

constexpr std::size_t max_numbered_posts = 256;
/// How long a numbered service keeps its process while others wait for one.
constexpr core::Microseconds turn = 2 * core::second;

pg::Vector<void (*)()> summoners;
std::span<Post> posts;
/// The last of them.
std::span<Post> numbered_posts;

/// The caller holds the mutex.
void release(Post &post) {
    post.database = InvalidOid;
    post.process = {};
    post.answered = post.asked;
    post.started_at = 0;
    post.settled_on = 0;
}

bool is_due(const Post &post) {
    return OidIsValid(post.database) && post.process.pid == 0 && now() >= post.started_at + service_restart_delay;
}

/// How many more numbered services may start. It reads without the mutex, so the answer may be a moment old.
int free_turns() {
    auto is_under_way = [](const Post &post) { return OidIsValid(post.database) && !is_due(post); };
    return max_numbered_services() - static_cast<int>(std::ranges::count_if(numbered_posts, is_under_way));
}

/// The one that has waited longest. Null if none is waiting.
Post *next_in_turn() {
    Post *next = nullptr;
    for (Post &post : numbered_posts)
        if (is_due(post) && (!next || post.started_at < next->started_at))
            next = &post;
    return next;
}

void start(Post &post) {
    Post seen = with_mutex([&] { return post; });
    bool exists = false;
    pg::in_transaction([&] { exists = SearchSysCacheExists1(DATABASEOID, ObjectIdGetDatum(seen.database)); });
    core::Microseconds time = now();
    with_mutex([&] { exists ? void(post.started_at = time) : release(post); });
    if (exists && !pg::start_for_database(seen.role, seen.database, seen.number) && seen.started_at == 0)
        ereport(WARNING, errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
                errmsg("could not start a trickle %s for the database with OID %u", seen.role, seen.database),
                errhint("Increase max_worker_processes."));
}

} // namespace

void add_summoner(void (*summon)()) {
    pg::in_context(TopMemoryContext, [&] { summoners.push_back(summon); });
}

void summon_services() {
    for (auto summon : summoners)
        pg::try_transaction(summon);
}

int max_numbered_services() {
    // The server's launcher and ours, a scheduler, one of its workers, and the relay.
    constexpr int others = 5;
    return std::max(1, max_worker_processes - others);
}

void request_service_memory() {
    static auto count = [] { return std::size_t{4} * max_worker_processes + max_numbered_posts; };
    pg::request_shared_area({"trickle services", [] { return sizeof(Post) * count(); },
                             [](void *memory, bool is_new) {
                                 posts = {static_cast<Post *>(memory), count()};
                                 numbered_posts = posts.last(max_numbered_posts);
                                 for (Post &post : is_new ? posts : std::span<Post>())
                                     ConditionVariableInit(&post.round_ended);
                             }});
}

core::Microseconds start_services() {
    for (Post &post : posts.first(posts.size() - numbered_posts.size()))
        if (is_due(post))
            start(post);
    for (Post *next; free_turns() > 0 && (next = next_in_turn()) != nullptr;)
        start(*next);
    bool is_any_held = std::ranges::any_of(posts, [](const Post &post) { return OidIsValid(post.database); });
    return is_any_held ? now() + service_restart_delay : core::Agenda::never;
}

bool has_services(Oid database) {
    return with_mutex([&] { return std::ranges::count(posts, database, &Post::database) > 0; });
}

void stop_services(Oid database) {
    for (const Post &post : posts)
        if (pid_t pid = with_mutex([&] { return post.database == database ? post.process.pid : 0; }); pid != 0)
            kill(pid, SIGTERM);
}

/// The caller holds the mutex.
Post *Service::find(Oid database) const {
    for (Post &post : OidIsValid(number_) ? numbered_posts : posts.first(posts.size() - numbered_posts.size()))
        if (post.database == database &&
            (!OidIsValid(database) || (post.number == number_ && strcmp(post.role, role_) == 0)))
            return &post;
    return nullptr;
}

uint64 Service::ask(bool is_urgent) const {
    Latch *to_wake = nullptr;
    uint64 request = posts.empty() ? 0 : with_mutex([&]() -> uint64 {
        Post *post = find(MyDatabaseId);
        if (post == nullptr && (post = find(InvalidOid)) != nullptr) {
            post->number = number_;
            post->database = MyDatabaseId;
            strlcpy(post->role, role_, sizeof post->role);
            to_wake = shared->launcher.latch;
        }
        if (post == nullptr)
            return 0;
        if (post->process.latch && (std::exchange(post->is_idle, false) || is_urgent))
            to_wake = post->process.latch;
        post->is_urgent |= is_urgent;
        return ++post->asked;
    });
    if (to_wake)
        SetLatch(to_wake);
    return request;
}

void Service::summon() const {
    ask(false);
}

void Service::summon_running() const {
    for (const Post &post : numbered_posts) {
        // Unguarded, since this runs after every round of the relay. A wrong guess costs a round, or delays one.
        if (post.database == MyDatabaseId && post.process.pid != 0 && strcmp(post.role, role_) == 0)
            Service(role_, post.number).summon();
    }
}

bool Service::is_running() const {
    return !posts.empty() && with_mutex([&] { return find(MyDatabaseId) && find(MyDatabaseId)->process.pid != 0; });
}

bool Service::has_had_its_turn() const {
    const Post *post = OidIsValid(number_) ? with_mutex([&] { return find(MyDatabaseId); }) : nullptr;
    return post && now() > post->started_at + turn && next_in_turn() && free_turns() <= 0;
}

uint64 Service::settled_on() const {
    return posts.empty() ? 0 : with_mutex([&] { return find(MyDatabaseId) ? find(MyDatabaseId)->settled_on : 0; });
}

uint64 Service::news_count() const {
    return posts.empty() ? 0 : with_mutex([&] { return find(MyDatabaseId) ? find(MyDatabaseId)->news_count : 0; });
}

template <class IsOver>
bool Service::wait(core::Microseconds deadline, IsOver is_over) const {
    Post *post = posts.empty() ? nullptr : with_mutex([&] { return find(MyDatabaseId); });
    bool over = false;
    while (!(over = post && with_mutex([&] { return is_over(*post); })) && now() < deadline) {
        auto milliseconds = std::min(deadline - now(), idle_period) / core::millisecond + 1;
        if (post == nullptr) {
            pg_usleep(milliseconds * core::millisecond);
            CHECK_FOR_INTERRUPTS();
            break;
        }
        ConditionVariableTimedSleep(&post->round_ended, milliseconds, PG_WAIT_EXTENSION);
    }
    ConditionVariableCancelSleep();
    return over;
}

bool Service::await_round(core::Microseconds deadline) const {
    uint64 request = ask(true);
    return request != 0 && wait(deadline, [&](const Post &post) { return post.answered >= request; });
}

void Service::await_news(uint64 known_count, core::Microseconds deadline) const {
    wait(deadline, [&](const Post &post) { return post.news_count != known_count; });
}

void Service::serve(Oid database, Round (*round)()) const {
    // Before connecting, so that a command which needs the database to itself can find this process.
    Post *post = with_mutex([&] {
        Post *found = find(database);
        return found && found->process.pid == 0 ? (found->process = {MyProcPid, MyLatch}, found) : nullptr;
    });
    if (post == nullptr)
        return;
    // This runs after the post is left, so that the next in turn need not wait for the launcher's clock.
    if (OidIsValid(number_))
        before_shmem_exit([](int, Datum) { wake(shared->launcher); }, 0);
    enter(post->process);
    pg::connect(database);
    for (MemoryContextSwitchTo(pg::make_context("trickle round"));; MemoryContextReset(CurrentMemoryContext)) {
        uint64 request = with_mutex([&] { return post->is_urgent = post->is_idle = false, post->asked; });
        Round done = round();
        pgstat_report_stat(false);
        bool is_over = with_mutex([&] {
            post->answered = request;
            post->settled_on = done.settled_on;
            post->news_count += done.has_news;
            return !done.has_work && post->asked == request && (release(*post), true);
        });
        ConditionVariableBroadcast(&post->round_ended);
        if (is_over || has_had_its_turn())
            return;
        pg::sleep_until(with_mutex([&] { return post->is_urgent; }) ? 0 : now() + pause_between_rounds);
        if (with_mutex([&] { return post->is_idle = post->asked == request; }))
            pg::sleep_until(now() + idle_period);
    }
}

} // namespace trickle::scheduler
