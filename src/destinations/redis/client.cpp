#include "destinations/redis/client.hpp"

#include <array>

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

void Client::send(const Command &command) {
    std::vector<const char *> arguments;
    std::vector<std::size_t> sizes;
    for (std::string_view argument : command) {
        arguments.push_back(argument.data());
        sizes.push_back(argument.size());
    }
    char *formatted = nullptr;
    auto size = redisFormatCommandArgv(&formatted, static_cast<int>(command.size()), arguments.data(), sizes.data());
    if (size < 0)
        throw std::bad_alloc();
    std::unique_ptr<char, void (*)(char *)> bytes(formatted, redisFreeCommand);
    socket_.write({formatted, static_cast<std::size_t>(size)}, Clock::now() + host_.timeout());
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
