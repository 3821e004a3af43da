// All the WebSockets of a server, behind one descriptor.
#pragma once

#include "control/http/channel.hpp"

#include <list>

namespace trickle::http {

class Channels {
  public:
    /// Throws if the system has no descriptor left.
    Channels();
    Channels(const Channels &) = delete;
    Channels &operator=(const Channels &) = delete;
    ~Channels();

    /// Readable when any of them needs run(), or a descriptor that has been included is readable.
    int descriptor() const { return epoll_; }
    bool include(int descriptor) const;

    void add(std::unique_ptr<Channel> channel);
    /// Receives and sends what it can. Returns whether it has closed any.
    bool run();
    void close_all() { all_.clear(); }

    std::size_t unsent() const;
    /// Those that have had something unsent since then.
    void cut_off_slow(Clock::time_point since);

  private:
    struct Watched {
        std::unique_ptr<Channel> channel;
        /// It waits for its socket to take more.
        bool is_behind = false;
    };

    bool watch(int socket, int operation, std::uint32_t events, Channel *channel) const;
    /// Returns false once it is closed.
    bool tend(Watched &watched, Clock::time_point now) const;

    int epoll_;
    std::list<Watched> all_;
};

} // namespace trickle::http
