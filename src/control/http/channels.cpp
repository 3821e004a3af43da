#include "control/http/channels.hpp"

#include "core/error.hpp"

#include <array>
#include <cstring>
#include <sys/epoll.h>
#include <unistd.h>
#include <utility>

namespace trickle::http {

Channels::Channels() : epoll_(epoll_create1(EPOLL_CLOEXEC)) {
    if (epoll_ < 0)
        throw core::Error("58000", strerror(errno), "Check the system's limit on open files.");
}

Channels::~Channels() {
    close(epoll_);
}

bool Channels::watch(int socket, int operation, std::uint32_t events, Channel *channel) const {
    epoll_event wanted = {events, {channel}};
    return epoll_ctl(epoll_, operation, socket, &wanted) == 0;
}

bool Channels::include(int descriptor) const {
    return watch(descriptor, EPOLL_CTL_ADD, EPOLLIN, nullptr);
}

void Channels::add(std::unique_ptr<Channel> channel) {
    Channel &added = *all_.emplace_back(Watched{std::move(channel)}).channel;
    watch(added.socket().descriptor(), EPOLL_CTL_ADD, EPOLLIN, &added) ? added.receive() : added.socket().cut_off();
}

bool Channels::tend(Watched &watched, Clock::time_point now) const {
    WebSocket &socket = watched.channel->socket();
    watched.channel->tend(now);
    if (!socket.is_open())
        return watch(socket.descriptor(), EPOLL_CTL_DEL, 0, nullptr), false;
    if (bool is_behind = socket.unsent() > 0; std::exchange(watched.is_behind, is_behind) != is_behind)
        watch(socket.descriptor(), EPOLL_CTL_MOD, is_behind ? EPOLLIN | EPOLLOUT : EPOLLIN, watched.channel.get());
    return true;
}

bool Channels::run() {
    std::array<epoll_event, 256> events;
    int count = epoll_wait(epoll_, events.data(), events.size(), 0);
    for (const epoll_event &event : std::span(events.data(), std::max(count, 0)))
        if (event.data.ptr)
            static_cast<Channel *>(event.data.ptr)->receive();
    return std::erase_if(all_, [&, now = Clock::now()](Watched &each) { return !tend(each, now); }) > 0;
}

std::size_t Channels::unsent() const {
    std::size_t sum = 0;
    for (const Watched &each : all_)
        sum += each.channel->socket().unsent();
    return sum;
}

void Channels::cut_off_slow(Clock::time_point since) {
    for (const Watched &each : all_)
        if (WebSocket &socket = each.channel->socket(); socket.unsent() > 0 && socket.behind_since() < since)
            socket.cut_off();
}

} // namespace trickle::http
