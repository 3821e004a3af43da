// Who waits for the dispatcher's answers: a request, or a subscription on a WebSocket.
#pragma once

#include "control/http/clock.hpp"
#include "control/http/wire.hpp"

#include <optional>
#include <vector>

namespace trickle::http {

class Caller {
  public:
    Caller(const Caller &) = delete;
    Caller &operator=(const Caller &) = delete;
    virtual ~Caller() = default;

    bool is_live() const { return call.path.starts_with(control::live_path); }

    /// The status with which to refuse it, from its form alone. Zero if there is none.
    virtual int fault() const = 0;
    /// It has its one reply, and is no stream.
    virtual void conclude() = 0;

    // For a stream.
    virtual void begin_stream() = 0;
    /// The body of a good reply, which may have no news.
    virtual void send_news(std::string_view body) = 0;
    virtual void send_waiting() = 0;
    virtual void end_stream(const Reply &failure) = 0;
    /// Whether it is to be told more now.
    virtual bool is_ready() const = 0;

    const std::uint64_t id;
    /// The one that its access token is for; zero if it has no such token.
    std::uint32_t database = 0;
    Call call = {};
    std::optional<Reply> reply;
    /// How many jobs it waits for.
    int jobs = 0;
    bool is_stream = false;
    /// Its token was not known to be good when it came.
    bool is_stranger = true;
    /// A stream is polled then, or once one of these signals has changed, or at once if its client has asked.
    Clock::time_point poll_at;
    std::vector<control::Watch> watches;
    bool is_hurried = false;
    /// Of a stream: its last poll could not be answered, as for a lock.
    bool is_held_up = false;

  protected:
    explicit Caller(std::uint64_t id) : id(id) {}
};

} // namespace trickle::http
