#include "destinations/redis/client.hpp"

#include <algorithm>
#include <array>
#include <charconv>

namespace trickle::destination::redis {

Client::Client(const Host &host) : host_(host) {
    if (!reader_)
        throw std::bad_alloc();
    const char *user = host.option("user"), *password = host.option("password");
    if (password)
        run(user ? Command{"AUTH", user, password} : Command{"AUTH", password});
    if (!url_.path.empty())
        run({"SELECT", url_.path});
}

/// Redis is idle meanwhile, and hiredis would call sprintf() for each argument.
void Client::send(const Command &command) {
    constexpr std::size_t max_framing = 24;
    std::size_t size = max_framing;
    for (std::string_view argument : command)
        size += argument.size() + max_framing;
    auto bytes = std::make_unique_for_overwrite<char[]>(size);
    char *end = bytes.get();
    auto add_line = [&](std::string_view text) { end = std::copy_n("\r\n", 2, std::ranges::copy(text, end).out); };
    auto add_count = [&](char kind, std::size_t count) {
        *end = kind;
        end = std::to_chars(end + 1, end + max_framing, count).ptr;
        add_line("");
    };
    add_count('*', command.size());
    for (std::string_view argument : command) {
        add_count('$', argument.size());
        add_line(argument);
    }
    socket_.write({bytes.get(), end}, Clock::now() + host_.timeout());
}

Reply Client::receive() {
    Clock::time_point deadline = Clock::now() + host_.timeout();
    std::array<char, 16384> room;
    for (void *reply = nullptr; redisReaderGetReply(reader_.get(), &reply) == REDIS_OK;) {
        if (reply)
            return {static_cast<redisReply *>(reply), freeReplyObject};
        redisReaderFeed(reader_.get(), room.data(), socket_.read(room, deadline));
    }
    throw Failure(std::string("it does not answer as Redis would: ") + reader_->errstr);
}

Reply Client::result(bool is_busy) {
    if (is_busy)
        host_.meanwhile();
    Reply reply = receive();
    if (reply->type == REDIS_REPLY_ERROR)
        throw Failure(reply->str);
    return reply;
}

std::string Client::setting(std::string_view name) {
    send({"CONFIG", "GET", name});
    Reply reply = receive();
    return elements_of(reply.get()).size() == 2 ? std::string(view(text_of(reply->element[1]))) : "";
}

std::string Client::info(std::string_view section) {
    send({"INFO", section});
    Reply reply = receive();
    return reply->type == REDIS_REPLY_ERROR ? "" : std::string(view(text_of(reply.get())));
}

} // namespace trickle::destination::redis
