// Turns requests into jobs, and answers into responses.
//
// A stream is asked about only when it has sent all that it had. So a client that is slow gets fewer, larger
// deliveries, and never has more than one waiting.
#pragma once

#include "control/http/exchange.hpp"
#include "control/http/limits.hpp"

#include <map>
#include <memory>
#include <vector>

namespace trickle::http {

class Dispatcher {
  public:
    using Outcome = control::HttpServer::Outcome;

    explicit Dispatcher(const control::HttpSettings &settings);

    Exchange &open(MHD_Connection *connection, const char *method, const char *path);
    void close(const Exchange &exchange);
    /// For a request that is all there, or too large. It then has a reply or a job, unless it is static.
    void dispatch(Exchange &exchange);

    /// Makes jobs for the streams that are due, and gives up on those that have waited too long.
    void tend();
    /// The library cannot stop while it has a suspended connection.
    void cut_off_all();

    std::span<const control::Job> waiting_jobs();
    void start(std::uint64_t job) { jobs_.at(job).is_started = true; }
    void finish(std::uint64_t job, Outcome outcome, std::string_view answer);

  private:
    struct Pending {
        std::uint32_t database;
        bool may_be_slow;
        /// By their ids, since a client can leave.
        std::vector<std::uint64_t> exchanges = {};
        std::string message = {};
        Clock::time_point queued_at = Clock::now();
        bool is_started = false;
        bool is_long = false;
    };

    Pending &add_job(std::uint32_t database, bool may_be_slow);
    void add_call(Pending &job, Exchange &exchange);
    RecordBudget &budget_of(const Exchange &exchange) { return exchange.is_stranger ? strangers_records_ : records_; }
    void refuse(Exchange &exchange, int status, bool names_its_database);
    void take_first(Exchange &exchange, Reply reply);
    void take_next(Exchange &exchange, Reply reply);
    bool is_due(const Exchange &stream, Clock::time_point now) const;
    void poll(std::vector<Exchange *> streams);

    std::string cors_origins_;
    std::size_t max_streams_;
    std::uint32_t (*read_signal_)(std::uint32_t) noexcept;
    std::span<const std::uint32_t> (*databases_)() noexcept;
    RequestRates rates_;
    RecordBudget records_;
    RecordBudget strangers_records_;

    std::uint64_t last_id_ = 0;
    std::map<std::uint64_t, std::unique_ptr<Exchange>> exchanges_;
    std::size_t live_exchanges_ = 0;
    std::map<std::uint64_t, Pending> jobs_;
    std::vector<control::Job> waiting_;
    Clock::time_point tidy_at_;
};

} // namespace trickle::http
