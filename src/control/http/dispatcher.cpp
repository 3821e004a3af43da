#include "control/http/dispatcher.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>
#include <utility>

namespace trickle::http {

namespace {

/// How often a quiet stream gets a keep-alive, after its token and its privileges have been checked again.
constexpr auto recheck_period = 3s;
/// Between two looks for due streams, unless there is news.
constexpr auto shortest_rest = 10ms;
constexpr auto max_wait_for_handler = 10s;
/// In one database. That leaves a handler for new streams and for the other actions.
constexpr int max_long_actions = 2;

/// Whether it runs a table's whole query or copies its rows. A wrong guess only changes how long it may have to wait.
bool is_long_action(const Call &call) {
    return call.method == "POST" &&
           std::ranges::any_of(std::array{R"("refresh")", R"("repair")", R"("reseed")"},
                               [&](const char *name) { return call.argument.find(name) != std::string::npos; });
}

} // namespace

Dispatcher::Dispatcher(const control::HttpSettings &settings)
    : read_signal_(settings.read_signal), count_news_(settings.count_news), databases_(settings.databases),
      issuing_database_(settings.issuing_database), rates_(settings.requests_per_second),
      streams_(settings.read_signal) {}

void Dispatcher::add(Caller &caller, std::string_view database_name) {
    constexpr std::size_t max_size = 128, max_jwt_size = std::size_t{8} * 1024;
    std::string_view token = caller.call.access_token;
    if (token.starts_with(control::access_token_prefix) && token.size() < max_size)
        std::from_chars(token.begin() + control::access_token_prefix.size(), token.end(), caller.database);
    else if (std::ranges::count(token, '.') == 2 && token.size() <= max_jwt_size)
        caller.database = issuing_database_(database_name);
    callers_[caller.id] = &caller;
}

void Dispatcher::release(std::uint32_t database, const std::string &place, bool is_of_socket) {
    Call call = {.method = std::string(control::leave_method),
                 .argument = std::string(is_of_socket ? control::subscribe_method : ""),
                 .place = place};
    append_call(departures_[database], call);
}

void Dispatcher::remove(const Caller &caller) noexcept {
    callers_.erase(caller.id);
    streams_.remove(caller);
    try {
        // One that has a job is released when that ends.
        if (caller.call.is_poll && caller.jobs == 0)
            release(caller.database, caller.call.place, caller.call.method == control::subscribe_method);
    } catch (const std::bad_alloc &) {
        // It ends at its idle timeout.
    }
}

Dispatcher::Pending &Dispatcher::add_job(std::uint32_t database, bool may_be_slow) {
    return jobs_.emplace(++last_id_, Pending{database, may_be_slow}).first->second;
}

void Dispatcher::add_call(Pending &job, Caller &caller) {
    caller.call.unrecorded = budget_of(caller).offer();
    append_call(job.message, caller.call);
    job.callers.push_back(
        {caller.id, caller.call.is_poll ? caller.call.place : "", caller.call.method == control::subscribe_method});
    caller.jobs++;
}

void Dispatcher::refuse(Caller &caller, int status, bool names_its_database) {
    caller.reply = refusal(status);
    caller.call.refusal = status;
    caller.call.argument.clear();
    std::int64_t offer = budget_of(caller).offer();
    for (std::uint32_t database :
         names_its_database ? std::span<const std::uint32_t>(&caller.database, 1) : databases_())
        if (database != 0 && offer >= 0)
            add_call(add_job(database, false), caller);
    budget_of(caller).spend(offer);
}

void Dispatcher::dispatch(Caller &caller) {
    int status = caller.fault();
    caller.is_stranger = !rates_.is_known(caller.call.access_token);
    // What does not even look like a token is counted apart.
    if (!rates_.admit(caller.call.access_token, caller.call.client + (caller.database == 0 ? " none" : "")))
        status = MHD_HTTP_TOO_MANY_REQUESTS;
    if (status != 0)
        return refuse(caller, status, caller.database != 0);
    Pending &job = add_job(caller.database, caller.call.path != "/metrics" && caller.call.path != "/api/overview");
    job.is_long = is_long_action(caller.call);
    add_call(job, caller);
}

void Dispatcher::hurry(Caller &stream) {
    next_poll_ = {};
    stream.is_hurried |= rates_.admit(stream.call.access_token, stream.call.client);
    if (streams_.remove(stream))
        streams_.add(stream);
}

void Dispatcher::take_first(Caller &caller, Reply reply) {
    bool opens_stream = reply.content_type == control::event_stream_type;
    if (reply.status == MHD_HTTP_UNAUTHORIZED)
        rates_.reject(caller.call.access_token);
    else if (caller.is_stranger && (opens_stream || reply.status != MHD_HTTP_SERVICE_UNAVAILABLE))
        rates_.accept(caller.call.access_token, caller.call.client);
    if (opens_stream) {
        caller.is_stream = true;
        caller.is_stranger = false;
        caller.reply = {MHD_HTTP_OK, reply.content_type};
        caller.begin_stream();
        return take_next(caller, std::move(reply));
    }
    caller.reply = std::move(reply);
}

void Dispatcher::take_next(Caller &caller, Reply reply) {
    bool has_place = !reply.place.empty();
    if (has_place) {
        caller.call.is_poll = true;
        caller.call.argument.clear();
        caller.call.place = std::move(reply.place);
    }
    // Until it has had a result, it waits only for a lock, and is told of any other fault as it would have been at
    // once.
    caller.is_held_up = reply.status == MHD_HTTP_SERVICE_UNAVAILABLE &&
                        (caller.call.is_poll || reply.content_type == control::event_stream_type);
    if (caller.is_held_up) {
        // With a place, its results are only out of step.
        caller.poll_at = Clock::now() + (has_place ? 10ms : 200ms);
        for (control::Watch &watch : caller.watches)
            watch.count = read_signal_(watch.signal);
        return caller.send_waiting();
    }
    if (reply.status != MHD_HTTP_OK)
        return caller.end_stream(reply);
    caller.send_news(reply.body);
    caller.poll_at = Clock::now() + recheck_period;
    caller.watches.resize(reply.watches.size() / sizeof(control::Watch));
    reply.watches.copy(reinterpret_cast<char *>(caller.watches.data()), reply.watches.size());
}

void Dispatcher::finish(std::uint64_t id, Outcome outcome, std::string_view answer) {
    auto job = jobs_.extract(id);
    for (const Pending::Member &member : job.mapped().callers) {
        // A handler leaves the rest of a long job's polls, which are then due again.
        bool is_answered = outcome == Outcome::Answered && !answer.empty();
        Reply reply = is_answered ? take_reply(answer)
                                  : refusal(outcome == Outcome::NoDatabase ? MHD_HTTP_UNAUTHORIZED
                                                                           : MHD_HTTP_SERVICE_UNAVAILABLE);
        auto found = callers_.find(member.id);
        if (found == callers_.end()) {
            if (const std::string &place = reply.place.empty() ? member.place : reply.place; !place.empty())
                release(job.mapped().database, place, member.is_of_socket);
            continue;
        }
        Caller &caller = *found->second;
        caller.jobs--;
        if (caller.call.refusal == 0 && (is_answered || outcome != Outcome::Answered)) {
            if (is_answered && reply.status != MHD_HTTP_OK && reply.content_type != control::event_stream_type)
                budget_of(caller).spend(caller.call.unrecorded);
            if (caller.is_stream)
                take_next(caller, std::move(reply));
            else if (outcome == Outcome::NoDatabase)
                refuse(caller, MHD_HTTP_UNAUTHORIZED, false);
            else
                take_first(caller, std::move(reply));
        }
        if (caller.jobs == 0 && !caller.is_stream)
            caller.conclude();
        else if (caller.is_stream)
            streams_.add(caller);
    }
    next_poll_ = std::min(next_poll_, streams_.due_at());
}

/// A job is made only when the one before it in its lane has begun, and so has all that is due by then.
void Dispatcher::poll(Clock::time_point now) {
    std::set<StreamQueue::Lane> busy;
    for (const auto &[id, job] : jobs_)
        if (job.is_poll && !job.is_started)
            busy.emplace(job.database, job.may_be_slow);
    for (const auto &[lane, streams] : streams_.take_due(now, busy)) {
        Pending &job = add_job(lane.first, lane.second);
        job.is_poll = true;
        for (Caller *stream : streams) {
            stream->is_hurried = false;
            add_call(job, *stream);
        }
    }
    next_poll_ = std::clamp(streams_.due_at(), now + shortest_rest, now + recheck_period);
}

void Dispatcher::tend(bool may_poll) {
    Clock::time_point now = Clock::now();
    if (std::uint32_t news = count_news_(); std::exchange(news_seen_, news) != news) {
        streams_.notice_signals();
        next_poll_ = now;
    }
    if (may_poll && now >= next_poll_)
        poll(now);
    std::vector<std::uint64_t> overdue;
    for (const auto &[id, job] : jobs_)
        if (!job.is_started && now > job.queued_at + max_wait_for_handler)
            overdue.push_back(id);
    for (std::uint64_t id : overdue)
        finish(id, Outcome::Unavailable, {});
    for (auto &[database, calls] : std::exchange(departures_, {}))
        add_job(database, true).message = std::move(calls);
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

} // namespace trickle::http
