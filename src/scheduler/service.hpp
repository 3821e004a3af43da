// A service is a process that works for one database, in rounds, for as long as it has work. The launcher starts
// it when it is summoned, and again if it fails.
#pragma once

#include "scheduler/shared.hpp"

namespace trickle::scheduler {

/// `summon` is called in a transaction when a scheduler starts, and now and then after, to summon what the database
/// needs.
void add_summoner(void (*summon)());
void summon_services();

void request_service_memory();
/// For the launcher. Returns when to come back.
core::Microseconds start_services();

/// How many run at once in all databases, which leaves room for refreshes and the relay. If there are more, they take
/// turns.
int max_numbered_services();

bool has_services(Oid database);
/// The launcher starts them again, unless the database is gone.
void stop_services(Oid database);

struct Post;

/// One of the current database. Nothing here but serve() raises, short of a cancel.
class Service {
  public:
    /// Its main function is trickle_<role>_main. A role that has many processes numbers them.
    constexpr explicit Service(const char *role, Oid number = InvalidOid) : role_(role), number_(number) {}

    /// Has it do a round soon.
    void summon() const;
    /// The same for each of the role's processes that is running.
    void summon_running() const;
    bool is_running() const;
    /// For a numbered one's own process: whether it is to end after this round, since others are waiting.
    bool has_had_its_turn() const;
    /// Has it do a round at once, and waits for that. False if the deadline came first.
    bool await_round(core::Microseconds deadline) const;
    /// What its latest round said of the state that it dealt with; zero if it left anything undone.
    uint64 settled_on() const;
    /// Counts the rounds that had news.
    uint64 news_count() const;
    void await_news(uint64 known_count, core::Microseconds deadline) const;

    struct Round {
        /// If not, the process ends.
        bool has_work = true;
        bool has_news = false;
        uint64 settled_on = 0;
    };

    /// The process's main loop. `round` is called outside any transaction, in a context that is reset after it.
    void serve(Oid database, Round (*round)()) const;

  private:
    Post *find(Oid database) const;
    /// Returns the number of the request, or zero if there is no post to be had.
    uint64 ask(bool is_urgent) const;
    template <class IsOver>
    bool wait(core::Microseconds deadline, IsOver is_over) const;

    const char *role_;
    Oid number_;
};

} // namespace trickle::scheduler
