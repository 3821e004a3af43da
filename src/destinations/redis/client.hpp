// Commands and replies, which hiredis writes and reads.
#pragma once

#include "destinations/redis/socket.hpp"

#include <vector>

#include <hiredis/hiredis.h>

namespace trickle::destination::redis {

using Reply = std::unique_ptr<redisReply, void (*)(void *)>;
using Command = std::vector<std::string_view>;

/// Null data unless it is a string, a status or an error.
inline TrickleText text_of(const redisReply *reply) {
    return {reply->str, reply->str ? reply->len : 0};
}
inline std::span<redisReply *> elements_of(const redisReply *reply) {
    return {reply->element, reply->element ? reply->elements : 0};
}

class Client {
  public:
    /// Connects, logs in, and chooses the url's database.
    explicit Client(const Host &host);

    void send(const Command &command);
    /// The reply may be an error.
    Reply receive();
    /// Throws if it is. `is_busy` lets the host work meanwhile.
    Reply result(bool is_busy = false);
    Reply run(const Command &command) { return send(command), result(); }

    /// Empty if the user may not ask.
    std::string setting(std::string_view name);
    /// The same, for a section of INFO. Services that hide CONFIG answer this.
    std::string info(std::string_view section);

  private:
    const Host &host_;
    Url url_ = Url::of(host_.option("url"));
    Socket socket_{host_, url_, url_.scheme == "rediss"};
    std::unique_ptr<redisReader, void (*)(redisReader *)> reader_{redisReaderCreate(), redisReaderFree};
};

} // namespace trickle::destination::redis
