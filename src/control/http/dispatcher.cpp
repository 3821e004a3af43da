#include "control/http/dispatcher.hpp"

#include <algorithm>
#include <array>
#include <tuple>

namespace trickle::http {

namespace {

/// How often a quiet stream gets a keep-alive, after its token and its privileges have been checked again.
constexpr auto recheck_period = 3s;
constexpr auto max_wait_for_handler = 10s;
constexpr std::size_t max_polls_in_job = 100;
/// In one database. That leaves a handler for new streams and for the other actions.
constexpr int max_long_actions = 2;
/// For all streams together. Past it, nothing more is fetched, and the clients that hold it up are cut off.
constexpr std::size_t max_unsent = std::size_t{32} * 1024 * 1024;

/// Whether it runs a table's whole query or copies its rows. A wrong guess only changes how long it may have to wait.
bool is_long_action(const Call &call) {
    return call.method == "POST" &&
           std::ranges::any_of(std::array{R"("refresh")", R"("repair")", R"("reseed")"},
                               [&](const char *name) { return call.argument.find(name) != std::string::npos; });
}

} // namespace

Dispatcher::Dispatcher(const control::HttpSettings &settings)
    // Streams leave some connections for the dashboard and the metrics.
    : cors_origins_(settings.cors_origins),
      max_streams_(settings.max_connections - std::min(settings.max_connections / 2, 32)),
      read_signal_(settings.read_signal), databases_(settings.databases), rates_(settings.requests_per_second) {}

Exchange &Dispatcher::open(MHD_Connection *connection, const char *method, const char *path) {
    auto made = std::make_unique<Exchange>(++last_id_, connection, method, path, cors_origins_);
    Exchange &exchange = *(exchanges_[last_id_] = std::move(made));
    live_exchanges_ += exchange.is_live();
    return exchange;
}

void Dispatcher::close(const Exchange &exchange) {
    live_exchanges_ -= exchange.is_live();
    exchanges_.erase(std::uint64_t{exchange.id});
}

Dispatcher::Pending &Dispatcher::add_job(std::uint32_t database, bool may_be_slow) {
    return jobs_.emplace(++last_id_, Pending{database, may_be_slow}).first->second;
}

void Dispatcher::add_call(Pending &job, Exchange &exchange) {
    exchange.call.unrecorded = budget_of(exchange).offer();
    append_call(job.message, exchange.call);
    job.exchanges.push_back(exchange.id);
    exchange.jobs++;
}

void Dispatcher::refuse(Exchange &exchange, int status, bool names_its_database) {
    exchange.reply = refusal(status);
    exchange.call.refusal = status;
    exchange.call.argument.clear();
    std::int64_t offer = budget_of(exchange).offer();
    std::uint32_t own = exchange.database();
    for (std::uint32_t database : names_its_database ? std::span<const std::uint32_t>(&own, 1) : databases_())
        if (database != 0 && offer >= 0)
            add_call(add_job(database, false), exchange);
    budget_of(exchange).spend(offer);
}

void Dispatcher::dispatch(Exchange &exchange) {
    exchange.is_dispatched = true;
    int status = exchange.fault();
    if (status == 0 && exchange.is_static())
        return;
    exchange.is_stranger = !rates_.is_known(exchange.call.access_token);
    // What does not even look like a token is counted apart.
    if (!rates_.admit(exchange.call.access_token, exchange.call.client + (exchange.database() == 0 ? " none" : "")))
        status = MHD_HTTP_TOO_MANY_REQUESTS;
    if (status == 0 && exchange.is_live() && live_exchanges_ > max_streams_)
        status = MHD_HTTP_SERVICE_UNAVAILABLE;
    if (status != 0)
        return refuse(exchange, status, exchange.database() != 0);
    Pending &job =
        add_job(exchange.database(), exchange.call.path != "/metrics" && exchange.call.path != "/api/overview");
    job.is_long = is_long_action(exchange.call);
    add_call(job, exchange);
}

void Dispatcher::take_first(Exchange &exchange, Reply reply) {
    bool opens_stream = reply.content_type == control::event_stream_type;
    if (reply.status == MHD_HTTP_UNAUTHORIZED)
        rates_.reject(exchange.call.access_token);
    else if (exchange.is_stranger && (opens_stream || reply.status != MHD_HTTP_SERVICE_UNAVAILABLE))
        rates_.accept(exchange.call.access_token, exchange.call.client);
    if (opens_stream) {
        exchange.is_stream = true;
        exchange.is_stranger = false;
        exchange.reply = {MHD_HTTP_OK, reply.content_type};
        exchange.send("retry: 1000\n\n");
        return take_next(exchange, std::move(reply));
    }
    exchange.reply = std::move(reply);
}

void Dispatcher::take_next(Exchange &exchange, Reply reply) {
    // Until it has had a result, it waits only for a lock, and is told of any other fault as it would have been at
    // once.
    exchange.is_held_up = reply.status == MHD_HTTP_SERVICE_UNAVAILABLE &&
                          (exchange.call.is_poll || reply.content_type == control::event_stream_type);
    if (exchange.is_held_up) {
        exchange.poll_at = Clock::now() + 200ms;
        exchange.reply->signal_count = read_signal_(exchange.reply->signal);
        return exchange.send(": waiting\n\n");
    }
    if (reply.status != MHD_HTTP_OK) {
        exchange.send("event: FAILED\ndata: " + reply.body + "\n\n");
        return exchange.close_when_sent();
    }
    exchange.call.is_poll = true;
    exchange.send(reply.body.empty() ? ": keep-alive\n\n" : std::string_view(reply.body));
    exchange.call.last_event_id = std::move(reply.resume_token);
    exchange.poll_at = Clock::now() + recheck_period;
    exchange.reply = {reply.status, std::move(reply.content_type), {}, {}, reply.signal, reply.signal_count};
}

void Dispatcher::finish(std::uint64_t id, Outcome outcome, std::string_view answer) {
    auto job = jobs_.extract(id);
    for (std::uint64_t exchange_id : job.mapped().exchanges) {
        // A handler leaves the rest of a long job's polls, which are then due again.
        bool is_answered = outcome == Outcome::Answered && !answer.empty();
        Reply reply = is_answered ? take_reply(answer)
                                  : refusal(outcome == Outcome::NoDatabase ? MHD_HTTP_UNAUTHORIZED
                                                                           : MHD_HTTP_SERVICE_UNAVAILABLE);
        auto found = exchanges_.find(exchange_id);
        if (found == exchanges_.end())
            continue;
        Exchange &exchange = *found->second;
        exchange.jobs--;
        if (exchange.call.refusal == 0 && (is_answered || outcome != Outcome::Answered)) {
            if (is_answered && reply.status != MHD_HTTP_OK && reply.content_type != control::event_stream_type)
                budget_of(exchange).spend(exchange.call.unrecorded);
            if (exchange.is_stream)
                take_next(exchange, std::move(reply));
            else if (outcome == Outcome::NoDatabase)
                refuse(exchange, MHD_HTTP_UNAUTHORIZED, false);
            else
                take_first(exchange, std::move(reply));
        }
        if (exchange.jobs == 0 && !exchange.is_stream)
            exchange.resume();
    }
}

bool Dispatcher::is_due(const Exchange &stream, Clock::time_point now) const {
    return stream.is_stream && stream.jobs == 0 && stream.unsent() == 0 && !stream.is_closing() &&
           (now >= stream.poll_at || read_signal_(stream.reply->signal) != stream.reply->signal_count);
}

/// A job is for one live query, and streams that are held up have jobs of their own, so that they delay no others.
void Dispatcher::poll(std::vector<Exchange *> streams) {
    std::ranges::sort(streams, {}, &Exchange::poll_at);
    std::map<std::tuple<std::uint32_t, std::string_view, bool>, Pending *> filling;
    for (Exchange *stream : streams) {
        Pending *&job = filling[{stream->database(), stream->call.path, stream->is_held_up}];
        if (job == nullptr || job->exchanges.size() == max_polls_in_job)
            job = &add_job(stream->database(), stream->is_held_up);
        add_call(*job, *stream);
    }
}

void Dispatcher::tend() {
    Clock::time_point now = Clock::now();
    std::size_t unsent = 0;
    for (const auto &[id, exchange] : exchanges_)
        unsent += exchange->unsent();
    std::vector<Exchange *> due;
    for (const auto &[id, exchange] : exchanges_)
        if (unsent > max_unsent) {
            if (exchange->unsent() > 0 && now > exchange->behind_since + 1s)
                exchange->cut_off();
        } else if (is_due(*exchange, now)) {
            due.push_back(exchange.get());
        }
    poll(std::move(due));

    std::vector<std::uint64_t> overdue;
    for (const auto &[id, job] : jobs_)
        if (!job.is_started && now > job.queued_at + max_wait_for_handler)
            overdue.push_back(id);
    for (std::uint64_t id : overdue)
        finish(id, Outcome::Unavailable, {});
    if (now > tidy_at_) {
        rates_.forget_idle();
        tidy_at_ = now + 1s;
    }
}

std::span<const control::Job> Dispatcher::waiting_jobs() {
    waiting_.clear();
    Clock::time_point now = Clock::now();
    std::map<std::uint32_t, int> long_actions;
    for (const auto &[id, job] : jobs_)
        if (job.is_long && job.is_started)
            long_actions[job.database]++;
    for (const auto &[id, job] : jobs_)
        if (!job.is_started && (!job.is_long || ++long_actions[job.database] <= max_long_actions))
            waiting_.push_back(
                {id, job.database, job.may_be_slow, job.is_long, (now - job.queued_at) / 1ms, job.message});
    return waiting_;
}

void Dispatcher::cut_off_all() {
    for (const auto &[id, exchange] : exchanges_)
        exchange->cut_off();
}

} // namespace trickle::http
