#include "control/http/websocket.hpp"

#include <cerrno>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <utility>
#include <netinet/in.h>

namespace trickle::http {

namespace {

constexpr std::size_t max_message_size = std::size_t{256} * 1024, read_size = std::size_t{16} * 1024;
constexpr auto ping_period = 3s, longest_silence = 10s;

const std::uint8_t *bytes_of(std::string_view text) {
    return reinterpret_cast<const std::uint8_t *>(text.data());
}

ssize_t outcome_of(ssize_t count, wslay_event_context_ptr context) {
    if (count > 0)
        return count;
    wslay_event_set_error(context, count < 0 && (errno == EAGAIN || errno == EINTR) ? WSLAY_ERR_WOULDBLOCK
                                                                                    : WSLAY_ERR_CALLBACK_FAILURE);
    return -1;
}

} // namespace

WebSocket::WebSocket(int socket, MHD_UpgradeResponseHandle *handle, std::string_view early)
    : socket_(socket), handle_(handle), context_(nullptr, wslay_event_context_free), early_(early) {
    wslay_event_callbacks callbacks = {
        .recv_callback = read_some, .send_callback = write_some, .on_msg_recv_callback = take_message};
    wslay_event_context_ptr made = nullptr;
    if (wslay_event_context_server_init(&made, &callbacks, this) != 0)
        throw std::bad_alloc();
    context_.reset(made);
    wslay_event_config_set_max_recv_msg_length(made, max_message_size);
    // Or the kernel would take megabytes for a client that reads none of them.
    int buffer_size = 64 * 1024, is_on = 1;
    setsockopt(socket, SOL_SOCKET, SO_SNDBUF, &buffer_size, sizeof buffer_size);
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &is_on, sizeof is_on);
}

WebSocket::~WebSocket() {
    MHD_upgrade_action(handle_, MHD_UPGRADE_ACTION_CLOSE);
}

ssize_t WebSocket::read_some(wslay_event_context_ptr context, std::uint8_t *buffer, std::size_t size, int, void *self) {
    auto &own = *static_cast<WebSocket *>(self);
    if (std::size_t count = own.early_.copy(reinterpret_cast<char *>(buffer), size); count > 0)
        return own.early_.erase(0, count), static_cast<ssize_t>(count);
    // A peer that never stops sending must not keep the others waiting.
    if (own.allowance_ == 0)
        return wslay_event_set_error(context, WSLAY_ERR_WOULDBLOCK), -1;
    ssize_t count = recv(own.socket_, buffer, std::min(size, own.allowance_), MSG_DONTWAIT);
    if (count > 0) {
        own.allowance_ -= count;
        own.heard_at_ = Clock::now();
    }
    return outcome_of(count, context);
}

ssize_t WebSocket::write_some(wslay_event_context_ptr context, const std::uint8_t *data, std::size_t size, int flags,
                              void *self) {
    auto &own = *static_cast<WebSocket *>(self);
    ssize_t count =
        ::send(own.socket_, data, size, MSG_DONTWAIT | MSG_NOSIGNAL | (flags & WSLAY_MSG_MORE ? MSG_MORE : 0));
    // Its answer to a ping can wait behind a large message for as long as it is reading that.
    if (count > 0 && own.unsent() > max_message_size)
        own.heard_at_ = Clock::now();
    return outcome_of(count, context);
}

void WebSocket::take_message(wslay_event_context_ptr, const wslay_event_on_msg_recv_arg *message, void *self) noexcept {
    auto &own = *static_cast<WebSocket *>(self);
    try {
        if (!wslay_is_ctrl_frame(message->opcode))
            own.received_.emplace_back(reinterpret_cast<const char *>(message->msg), message->msg_length);
    } catch (const std::bad_alloc &) {
        own.cut_off();
    }
}

std::vector<std::string> WebSocket::receive() {
    allowance_ = read_size;
    is_cut_off_ |= wslay_event_recv(context_.get()) != 0;
    // Each ping gets a pong, whether or not the peer reads those.
    constexpr std::size_t max_queued = 10'000;
    is_cut_off_ |= wslay_event_get_queued_msg_count(context_.get()) > max_queued;
    return std::exchange(received_, {});
}

void WebSocket::send(std::string_view message) {
    if (unsent() == 0)
        behind_since_ = Clock::now();
    wslay_event_msg frame = {WSLAY_TEXT_FRAME, bytes_of(message), message.size()};
    is_cut_off_ |= wslay_event_queue_msg(context_.get(), &frame) == WSLAY_ERR_NOMEM;
}

void WebSocket::refuse(std::string_view reason) {
    wslay_event_queue_close(context_.get(), WSLAY_CODE_POLICY_VIOLATION, bytes_of(reason), reason.size());
}

void WebSocket::tend(Clock::time_point now) {
    if (now > pinged_at_ + ping_period) {
        pinged_at_ = now;
        wslay_event_msg ping = {WSLAY_PING};
        wslay_event_queue_msg(context_.get(), &ping);
        // A page is not told of pings.
        send("{}");
    }
    is_cut_off_ |= now > heard_at_ + longest_silence ||
                   (wslay_event_want_write(context_.get()) && wslay_event_send(context_.get()) != 0);
}

bool WebSocket::is_open() const {
    return !is_cut_off_ && !wslay_event_get_close_sent(context_.get());
}

} // namespace trickle::http
