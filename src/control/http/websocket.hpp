// A WebSocket that carries text messages. wslay does the framing.
#pragma once

#include "control/http/clock.hpp"

#include <memory>
#include <microhttpd.h>
#include <string>
#include <vector>
#include <wslay/wslay.h>

namespace trickle::http {

class WebSocket {
  public:
    /// `early` is what has been read from the socket already. It closes the connection when it goes.
    WebSocket(int socket, MHD_UpgradeResponseHandle *handle, std::string_view early);
    WebSocket(const WebSocket &) = delete;
    WebSocket &operator=(const WebSocket &) = delete;
    ~WebSocket();

    int descriptor() const { return socket_; }
    /// Some of the messages that have come.
    std::vector<std::string> receive();
    void send(std::string_view message);
    /// Sends what the socket takes, asks a quiet peer whether it is there, and gives up on one that is not.
    void tend(Clock::time_point now);

    std::size_t unsent() const { return wslay_event_get_queued_msg_length(context_.get()); }
    /// Since when it has had something unsent.
    Clock::time_point behind_since() const { return behind_since_; }
    /// For a peer that has broken the rules.
    void refuse(std::string_view reason);
    void cut_off() { is_cut_off_ = true; }
    bool is_open() const;

  private:
    static ssize_t read_some(wslay_event_context_ptr context, std::uint8_t *buffer, std::size_t size, int, void *self);
    static ssize_t write_some(wslay_event_context_ptr context, const std::uint8_t *data, std::size_t size, int,
                              void *self);
    static void take_message(wslay_event_context_ptr, const wslay_event_on_msg_recv_arg *message, void *self) noexcept;

    int socket_;
    MHD_UpgradeResponseHandle *handle_;
    std::unique_ptr<wslay_event_context, void (*)(wslay_event_context_ptr)> context_;
    std::string early_;
    std::vector<std::string> received_;
    /// How much more the call of receive() at hand may read.
    std::size_t allowance_ = 0;
    bool is_cut_off_ = false;
    Clock::time_point heard_at_ = Clock::now(), pinged_at_ = heard_at_, behind_since_;
};

} // namespace trickle::http
