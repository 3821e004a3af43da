#include "control/http/channel.hpp"

#include <rapidjson/document.h>
#include <utility>

namespace trickle::http {

namespace {

constexpr std::size_t max_subscriptions = 10'000;
/// For one that has no subscription, and so has shown no token.
constexpr auto longest_idleness = 15s;

std::string text_in(const rapidjson::Value &object, const char *name) {
    auto found = object.IsObject() ? object.FindMember(name) : rapidjson::Value::ConstMemberIterator();
    return object.IsObject() && found != object.MemberEnd() && found->value.IsString() ? found->value.GetString() : "";
}

} // namespace

class Channel::Subscription final : public Caller {
  public:
    Subscription(Channel &channel, std::uint32_t number)
        : Caller(channel.dispatcher_.new_id()), channel_(channel), number_(number) {}
    ~Subscription() override { channel_.dispatcher_.remove(*this); }

    int fault() const override { return database == 0 ? MHD_HTTP_UNAUTHORIZED : 0; }
    void conclude() override { end_stream(reply.value_or(Reply{})); }
    void begin_stream() override {}
    void send_news(std::string_view body) override {
        channel_.used_at_ = Clock::now();
        // A reply with no results has only a snapshot.
        if (std::exchange(wants_snapshot, false) || body.ends_with(']'))
            send(body);
    }
    void send_waiting() override { channel_.used_at_ = Clock::now(); }
    void end_stream(const Reply &failure) override {
        send(R"("status":)" + std::to_string(failure.status) + R"(,"error":)" + failure.body);
        is_over = true;
        channel_.ended_.push_back(number_);
    }
    bool is_ready() const override { return !is_over && channel_.socket_->unsent() == 0; }

    /// The first reply tells the client that it is subscribed.
    bool wants_snapshot = true;
    bool is_over = false;

  private:
    void send(std::string_view members) {
        channel_.socket_->send((R"({"id":)" + std::to_string(number_) + ",").append(members) + "}");
    }

    Channel &channel_;
    std::uint32_t number_;
};

Channel::Channel(Dispatcher &dispatcher, const Exchange &handshake, std::unique_ptr<WebSocket> socket)
    : dispatcher_(dispatcher), client_(handshake.call.client), database_name_(handshake.database_name()),
      socket_(std::move(socket)) {}

Channel::~Channel() = default;

void Channel::receive() {
    for (std::string &message : socket_->receive())
        take(std::move(message));
}

void Channel::take(std::string message) {
    rapidjson::Document parsed;
    parsed.Parse<rapidjson::kParseIterativeFlag>(message.data(), message.size());
    std::string type = parsed.HasParseError() ? "" : text_in(parsed, "type");
    if ((type != "subscribe" && type != "unsubscribe" && type != "poll") || !parsed.HasMember("id") ||
        !parsed["id"].IsUint())
        return socket_->refuse("a message is a JSON object with an id, and the type subscribe, unsubscribe or poll");
    std::uint32_t number = parsed["id"].GetUint();
    if (auto found = subscriptions_.find(number); type == "poll" && found != subscriptions_.end()) {
        found->second->wants_snapshot = true;
        dispatcher_.hurry(*found->second);
    }
    if (type != "poll")
        subscriptions_.erase(number);
    if (type != "subscribe")
        return;
    if (subscriptions_.size() >= max_subscriptions)
        return socket_->refuse("a connection has at most 10,000 subscriptions");
    Subscription &added = *(subscriptions_[number] = std::make_unique<Subscription>(*this, number));
    bool has_query = parsed.HasMember("queries") && parsed["queries"].IsArray() && !parsed["queries"].Empty();
    std::string path = std::string(control::live_path) + (has_query ? text_in(parsed["queries"][0], "name") : "");
    added.call = {std::string(control::subscribe_method), path, client_, text_in(parsed, "token"), std::move(message)};
    dispatcher_.add(added, database_name_);
    dispatcher_.dispatch(added);
    if (added.jobs == 0)
        added.conclude();
}

void Channel::tend(Clock::time_point now) {
    for (std::uint32_t number : std::exchange(ended_, {}))
        if (auto found = subscriptions_.find(number); found != subscriptions_.end() && found->second->is_over)
            subscriptions_.erase(found);
    if (now > used_at_ + longest_idleness && subscriptions_.empty())
        socket_->refuse("it has had no subscription for 15 seconds");
    socket_->tend(now);
}

} // namespace trickle::http
