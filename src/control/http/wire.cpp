#include "control/http/wire.hpp"

namespace trickle::http {

namespace {

void append_field(std::string &message, std::string_view field) {
    auto size = static_cast<std::int32_t>(field.size());
    message.append(reinterpret_cast<const char *>(&size), sizeof size).append(field);
}

void append_field(std::string &message, std::int64_t number) {
    append_field(message, {reinterpret_cast<const char *>(&number), sizeof number});
}

void take_field(std::string_view &answer, std::string &field) {
    std::int32_t size = 0;
    answer.copy(reinterpret_cast<char *>(&size), sizeof size);
    field = answer.substr(sizeof size, std::max(size, 0));
    answer = answer.substr(sizeof size + field.size());
}

void take_field(std::string_view &answer, std::int64_t &number) {
    std::string bytes;
    take_field(answer, bytes);
    bytes.copy(reinterpret_cast<char *>(&number), sizeof number);
}

} // namespace

void append_call(std::string &message, Call &call) {
    call.each_field([&](const auto &field) { append_field(message, field); });
}

Reply take_reply(std::string_view &answer) {
    Reply reply = {};
    reply.each_field([&](auto &field) { take_field(answer, field); });
    return reply;
}

} // namespace trickle::http
