// The streams that wait for their next poll. Finding those that are due costs the same however many are not.
#pragma once

#include "control/http/caller.hpp"

#include <map>
#include <set>
#include <vector>

namespace trickle::http {

class StreamQueue {
  public:
    /// A database, and whether the streams are held up. Those that are have jobs of their own, and delay no others.
    using Lane = std::pair<std::uint32_t, bool>;
    using ReadSignal = decltype(control::HttpSettings::read_signal);

    explicit StreamQueue(ReadSignal read_signal) : read_signal_(read_signal) {}

    /// The stream's lane, `poll_at` and watches must not change while it is here.
    void add(Caller &stream);
    /// Returns whether it was here.
    bool remove(const Caller &stream) noexcept;

    /// Makes those due whose signals have changed.
    void notice_signals();
    /// Takes out as many streams as make a job, for each lane that has some due and is not busy.
    std::map<Lane, std::vector<Caller *>> take_due(Clock::time_point now, const std::set<Lane> &busy);
    /// When the next is due, unless a signal changes.
    Clock::time_point due_at() const;

  private:
    /// By `poll_at` and id.
    using Streams = std::map<std::pair<Clock::time_point, std::uint64_t>, Caller *>;
    struct Waiting {
        Streams with_news, quiet;
    };

    bool has_news(const Caller &stream) const;

    ReadSignal read_signal_;
    std::map<Lane, Waiting> lanes_;
    /// The quiet streams, by signal and id.
    std::map<std::pair<std::uint32_t, std::uint64_t>, Caller *> watchers_;
    /// By signal: its count at the last look.
    std::vector<std::uint32_t> counts_;
};

} // namespace trickle::http
