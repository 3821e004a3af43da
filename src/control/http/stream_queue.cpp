#include "control/http/stream_queue.hpp"

#include <algorithm>
#include <utility>

namespace trickle::http {

namespace {

/// Few of them are of quiet streams, so that those which have news wait little.
constexpr std::size_t max_polls_in_job = 100, max_rechecks_in_job = 10;

} // namespace

bool StreamQueue::has_news(const Caller &stream) const {
    return stream.is_hurried || std::ranges::any_of(stream.watches, [&](control::Watch watch) {
               return read_signal_(watch.signal) != watch.count;
           });
}

void StreamQueue::add(Caller &stream) {
    Waiting &lane = lanes_[{stream.database, stream.is_held_up}];
    bool is_quiet = !has_news(stream);
    (is_quiet ? lane.quiet : lane.with_news)[{stream.poll_at, stream.id}] = &stream;
    for (control::Watch watch : is_quiet ? stream.watches : std::span<control::Watch>()) {
        counts_.resize(std::max(counts_.size(), std::size_t{watch.signal} + 1));
        watchers_[{watch.signal, stream.id}] = &stream;
    }
}

bool StreamQueue::remove(const Caller &stream) noexcept {
    for (control::Watch watch : stream.watches)
        watchers_.erase({watch.signal, stream.id});
    auto lane = lanes_.find({stream.database, stream.is_held_up});
    std::pair key(stream.poll_at, stream.id);
    return lane != lanes_.end() && lane->second.with_news.erase(key) + lane->second.quiet.erase(key) > 0;
}

void StreamQueue::notice_signals() {
    std::vector<Caller *> woken;
    for (std::uint32_t signal = 0; signal < counts_.size(); signal++)
        if (std::uint32_t count = read_signal_(signal); std::exchange(counts_[signal], count) != count)
            for (auto each = watchers_.lower_bound({signal, 0}); each != watchers_.end() && each->first.first == signal;
                 ++each)
                woken.push_back(each->second);
    for (Caller *stream : woken) {
        remove(*stream);
        add(*stream);
    }
}

std::map<StreamQueue::Lane, std::vector<Caller *>> StreamQueue::take_due(Clock::time_point now,
                                                                         const std::set<Lane> &busy) {
    std::map<Lane, std::vector<Caller *>> due;
    for (const auto &[lane, waiting] : lanes_) {
        if (busy.contains(lane))
            continue;
        std::vector<Caller *> taken;
        auto take = [&](const Streams &streams, Clock::time_point until, std::size_t most) {
            for (auto each = streams.begin();
                 each != streams.end() && each->first.first <= until && taken.size() < most; ++each)
                if (each->second->is_ready())
                    taken.push_back(each->second);
        };
        take(waiting.quiet, now, lane.second ? max_polls_in_job : max_rechecks_in_job);
        take(waiting.with_news, Clock::time_point::max(), taken.size() + max_polls_in_job);
        // The oldest first, whatever their kind: a handler may not get to the end of its job.
        std::ranges::stable_sort(taken, {}, &Caller::poll_at);
        taken.resize(std::min(taken.size(), max_polls_in_job));
        for (const Caller *stream : taken)
            remove(*stream);
        if (!taken.empty())
            due[lane] = std::move(taken);
    }
    std::erase_if(lanes_, [](const auto &each) { return each.second.with_news.empty() && each.second.quiet.empty(); });
    return due;
}

Clock::time_point StreamQueue::due_at() const {
    Clock::time_point first = Clock::time_point::max();
    for (const auto &[lane, waiting] : lanes_)
        if (!waiting.with_news.empty())
            return {};
        else if (!waiting.quiet.empty())
            first = std::min(first, waiting.quiet.begin()->first.first);
    return first;
}

} // namespace trickle::http
