// Turns requests into jobs, and answers into responses.
//
// A stream is asked about only when it has sent all that it had. So a client that is slow gets fewer, larger
// deliveries, and never has more than one waiting.
#pragma once

#include "control/http/exchange.hpp"
#include "control/http/limits.hpp"
#include "control/http/stream_queue.hpp"

#include <map>
#include <memory>
#include <vector>

namespace trickle::http {

class Dispatcher {
  public:
    using Outcome = control::HttpServer::Outcome;

    explicit Dispatcher(const control::HttpSettings &settings);

    std::uint64_t new_id() { return ++last_id_; }
    /// It finds the caller's database. The name is for a token that has none of its own.
    void add(Caller &caller, std::string_view database_name);
    /// That releases a stream's subscriptions.
    void remove(const Caller &caller) noexcept;
    /// For a request that is all there, or too large. It then has a reply or a job.
    void dispatch(Caller &caller);
    /// Has a stream polled soon, as far as its token's rate allows.
    void hurry(Caller &stream);

    /// Gives up on the jobs that have waited too long. With `may_poll`, it makes jobs for the streams that are due.
    void tend(bool may_poll);
    /// When a stream is due next, though no signal has changed.
    Clock::time_point next_poll() const { return next_poll_; }

    std::span<const control::Job> waiting_jobs();
    void start(std::uint64_t job) { jobs_.at(job).is_started = true; }
    void finish(std::uint64_t job, Outcome outcome, std::string_view answer);

  private:
    struct Pending {
        std::uint32_t database;
        bool may_be_slow;
        /// A client can leave, so this has what it takes to release its subscriptions then.
        struct Member {
            std::uint64_t id;
            std::string place;
            bool is_of_socket;
        };
        std::vector<Member> callers = {};
        std::string message = {};
        Clock::time_point queued_at = Clock::now();
        bool is_started = false;
        bool is_long = false;
        bool is_poll = false;
    };

    Pending &add_job(std::uint32_t database, bool may_be_slow);
    void add_call(Pending &job, Caller &caller);
    RecordBudget &budget_of(const Caller &caller) { return caller.is_stranger ? strangers_records_ : records_; }
    void refuse(Caller &caller, int status, bool names_its_database);
    void release(std::uint32_t database, const std::string &place, bool is_of_socket);
    void take_first(Caller &caller, Reply reply);
    void take_next(Caller &caller, Reply reply);
    void poll(Clock::time_point now);

    std::uint32_t (*read_signal_)(std::uint32_t) noexcept;
    std::uint32_t (*count_news_)() noexcept;
    std::uint32_t news_seen_ = 0;
    std::span<const std::uint32_t> (*databases_)() noexcept;
    std::uint32_t (*issuing_database_)(std::string_view) noexcept;
    RequestRates rates_;
    /// Those that have no job.
    StreamQueue streams_;
    RecordBudget records_;
    RecordBudget strangers_records_;

    std::uint64_t last_id_ = 0;
    std::map<std::uint64_t, Caller *> callers_;
    /// By database: the calls for the streams whose clients have gone.
    std::map<std::uint32_t, std::string> departures_;
    std::map<std::uint64_t, Pending> jobs_;
    std::vector<control::Job> waiting_;
    Clock::time_point tidy_at_, next_poll_;
};

} // namespace trickle::http
