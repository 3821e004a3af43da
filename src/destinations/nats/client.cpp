#include "destinations/nats/client.hpp"

#include "destinations/text.hpp"

#include <cstring>

#include <rapidjson/document.h>

namespace trickle::destination::nats {

namespace {

constexpr Milliseconds glance(100);

void require(natsStatus status) {
    if (status == NATS_OK)
        return;
    natsStatus last = NATS_OK;
    const char *said = nats_GetLastError(&last);
    std::string_view message = last == status && said ? said : natsStatus_GetText(status);
    // It begins with the place in the library's source.
    if (std::size_t end = message.find("): "); message.starts_with('(') && end != std::string_view::npos)
        message.remove_prefix(end + 3);
    throw Failure(std::string(message));
}

/// Makes a call that gives a new object through a pointer.
template <class T, class Make>
natsStatus fill(Owned<T> &owner, Make make) {
    T *made = nullptr;
    natsStatus status = make(&made);
    owner.reset(made);
    return status;
}

natsStatus sign(char **, unsigned char **signature, int *size, const char *nonce, void *closure) {
    auto *signer = static_cast<Signer *>(closure);
    natsStatus status = nats_Sign(signer->seed, nonce, signature, size);
    signer->began_with_zero = status == NATS_OK && **signature == 0;
    return status;
}

natsStatus give_jwt(char **jwt, char **, void *own) {
    return (*jwt = strdup(static_cast<const char *>(own))) ? NATS_OK : NATS_NO_MEMORY;
}

Ack parse_ack(std::string_view text) {
    // By itself it would allocate 64 kB for each.
    alignas(std::max_align_t) char room[1024];
    rapidjson::MemoryPoolAllocator<> pool(room, sizeof room);
    rapidjson::Document json(&pool);
    if (json.Parse(text.data(), text.size()).HasParseError() || !json.IsObject())
        throw Failure("it does not answer as JetStream would");
    Ack ack;
    if (json.HasMember("error") && json["error"].IsObject()) {
        const rapidjson::Value &details = json["error"];
        ack.error = details.HasMember("err_code") && details["err_code"].IsInt() ? details["err_code"].GetInt() : -1;
        ack.text = details.HasMember("description") && details["description"].IsString()
                       ? details["description"].GetString()
                       : text;
    } else if (json.HasMember("seq") && json["seq"].IsUint64()) {
        ack.sequence = json["seq"].GetUint64();
        ack.is_duplicate = json.HasMember("duplicate") && json["duplicate"].IsTrue();
    } else {
        throw Failure("it does not answer as JetStream would");
    }
    return ack;
}

} // namespace

void Client::configure(natsOptions *options) {
    Url url = Url::of(host_.option("url"));
    require(natsOptions_SetURL(options, host_.option("url")));
    require(natsOptions_SetName(options, "trickle sync"));
    require(natsOptions_SetTimeout(options, slice_.count()));
    require(natsOptions_SetWriteDeadline(options, slice_.count()));
    require(natsOptions_SetIOBufSize(options, 256 * 1024));
    // After a break, what has arrived has to be looked up before anything is sent again.
    require(natsOptions_SetAllowReconnect(options, false));
    require(natsOptions_SetErrorHandler(
        options, [](natsConnection *, natsSubscription *, natsStatus, void *) {}, nullptr));
    if (url.scheme == "tls") {
        const char *authority = host_.option("ca_file"), *certificate = host_.option("cert_file"),
                   *key = host_.option("key_file");
        require(natsOptions_SetSecure(options, true));
        require(natsOptions_SetExpectedHostname(options, url.host.c_str()));
        if (authority)
            require(natsOptions_LoadCATrustedCertificates(options, authority));
        if (certificate)
            require(natsOptions_LoadCertificatesChain(options, certificate, key ? key : certificate));
    }

    if (const char *user = host_.option("user"))
        require(natsOptions_SetUserInfo(options, user, host_.option("password")));
    if (const char *token = host_.option("token"))
        require(natsOptions_SetToken(options, token));
    if (auto *jwt = const_cast<char *>(host_.option("jwt")); signer_.seed && jwt)
        require(natsOptions_SetUserCredentialsCallbacks(options, give_jwt, jwt, sign, &signer_));
    else if (signer_.seed)
        require(natsOptions_SetNKey(options, host_.option("nkey"), sign, &signer_));
}

Client::Client(const Host &host) : host_(host) {
    Owned<natsOptions> options(nullptr, natsOptions_Destroy);
    require(fill(options, natsOptions_Create));
    configure(options.get());
    // nats.c 3.4 leaves out a signature that begins with a zero byte. The next connection has another nonce to sign.
    natsStatus status = NATS_OK;
    do {
        host.pause();
        signer_.began_with_zero = false;
        status = fill(connection_, [&](natsConnection **made) { return natsConnection_Connect(made, options.get()); });
    } while (status != NATS_OK && signer_.began_with_zero);
    require(status);
    jsOptions patience;
    require(jsOptions_Init(&patience));
    patience.Wait = slice_.count();
    require(
        fill(jetstream_, [&](jsCtx **made) { return natsConnection_JetStream(made, connection_.get(), &patience); }));

    Owned<natsInbox> inbox(nullptr, natsInbox_Destroy);
    require(fill(inbox, natsInbox_Create));
    inbox_ = std::string(inbox.get()) + ".";
    require(fill(acks_, [&](natsSubscription **made) {
        return natsConnection_SubscribeSync(made, connection_.get(), (inbox_ + "*").c_str());
    }));
    require(natsSubscription_SetPendingLimits(acks_.get(), -1, -1));
}

bool Client::ask(const std::function<natsStatus(jsErrCode *)> &request) const {
    for (Clock::time_point deadline = Clock::now() + host_.timeout(); Clock::now() < deadline; host_.pause()) {
        auto code = static_cast<jsErrCode>(0);
        natsStatus status = request(&code);
        if (status == NATS_NOT_FOUND || code == JSStreamNotFoundErr || code == JSNoMessageFoundErr)
            return false;
        if (status == NATS_NO_RESPONDERS)
            throw Failure("JetStream is not enabled for this account, or not ready");
        if (status != NATS_TIMEOUT)
            return require(status), true;
    }
    Host::time_out();
}

Owned<jsStreamInfo> Client::find_stream(const std::string &name) {
    Owned<jsStreamInfo> info(nullptr, jsStreamInfo_Destroy);
    ask([&](jsErrCode *code) {
        return fill(info, [&](jsStreamInfo **found) {
            return js_GetStreamInfo(found, jetstream_.get(), name.c_str(), nullptr, code);
        });
    });
    return info;
}

Owned<jsStreamInfo> Client::add_stream(jsStreamConfig &config) {
    Owned<jsStreamInfo> info(nullptr, jsStreamInfo_Destroy);
    if (!ask([&](jsErrCode *code) {
            return fill(info, [&](jsStreamInfo **made) {
                return js_AddStream(made, jetstream_.get(), &config, nullptr, code);
            });
        }))
        throw Failure(std::string("could not create stream ") + config.Name);
    return info;
}

Owned<natsMsg> Client::last_message(const std::string &stream, const std::string &subject) {
    Owned<natsMsg> message(nullptr, natsMsg_Destroy);
    ask([&](jsErrCode *code) {
        return fill(message, [&](natsMsg **found) {
            return js_GetLastMsg(found, jetstream_.get(), stream.c_str(), subject.c_str(), nullptr, code);
        });
    });
    return message;
}

void Client::begin_burst() {
    before_burst_ = published_;
}

void Client::publish(const Message &message) {
    constexpr std::uint64_t between_pauses = 1000;
    Owned<natsMsg> made(nullptr, natsMsg_Destroy);
    std::string reply = inbox_ + std::to_string(++published_);
    require(fill(made, [&](natsMsg **out) {
        return natsMsg_Create(out, message.subject.c_str(), reply.c_str(), message.body.data(),
                              static_cast<int>(message.body.size()));
    }));
    for (const auto &[name, value] : message.headers)
        if (!value.empty())
            require(natsMsgHeader_Set(made.get(), name, value.c_str()));
    require(natsConnection_PublishMsg(connection_.get(), made.get()));
    if ((published_ - before_burst_) % between_pauses == 1)
        host_.pause();
}

/// A flush waits for the server to read all, which after a long burst costs more than it saves. If it fails, so does
/// the wait for an acknowledgement.
void Client::end_burst() {
    constexpr std::uint64_t long_burst = 100;
    if (published_ - before_burst_ < long_burst)
        natsConnection_FlushTimeout(connection_.get(), glance.count());
}

Ack Client::next_ack() {
    Owned<natsMsg> reply(nullptr, natsMsg_Destroy);
    for (Clock::time_point deadline = Clock::now() + host_.timeout(); Clock::now() < deadline;) {
        natsStatus status =
            fill(reply, [&](natsMsg **got) { return natsSubscription_NextMsg(got, acks_.get(), glance.count()); });
        if (status == NATS_TIMEOUT) {
            host_.pause();
            continue;
        }
        // The stream has been deleted, or has no leader.
        if (status == NATS_NO_RESPONDERS)
            throw Fenced();
        require(status);
        std::uint64_t number = std::strtoull(natsMsg_GetSubject(reply.get()) + inbox_.size(), nullptr, 10);
        if (number <= before_burst_)
            continue;
        Ack ack =
            parse_ack({natsMsg_GetData(reply.get()), static_cast<std::size_t>(natsMsg_GetDataLength(reply.get()))});
        ack.index = number - before_burst_ - 1;
        return ack;
    }
    Host::time_out();
}

} // namespace trickle::destination::nats
