// The subscriptions that share a WebSocket, and the messages by which they come and go. docs/http.md has the protocol.
#pragma once

#include "control/http/dispatcher.hpp"
#include "control/http/websocket.hpp"

namespace trickle::http {

class Channel {
  public:
    Channel(Dispatcher &dispatcher, const Exchange &handshake, std::unique_ptr<WebSocket> socket);
    Channel(const Channel &) = delete;
    Channel &operator=(const Channel &) = delete;
    ~Channel();

    WebSocket &socket() { return *socket_; }
    /// When the socket is readable.
    void receive();
    void tend(Clock::time_point now);

  private:
    class Subscription;
    using Subscriptions = std::map<std::uint32_t, std::unique_ptr<Subscription>>;

    void take(std::string message);

    Dispatcher &dispatcher_;
    std::string client_, database_name_;
    std::unique_ptr<WebSocket> socket_;
    /// By the client's numbers for them.
    Subscriptions subscriptions_;
    /// Those that have failed, until the next tend().
    std::vector<std::uint32_t> ended_;
    /// When a subscription of it was last answered.
    Clock::time_point used_at_ = Clock::now();
};

} // namespace trickle::http
