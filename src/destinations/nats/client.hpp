// A connection to JetStream. nats.c runs threads of its own, which never call us back but to sign in. Its calls cannot
// be interrupted, so none is given long.
#pragma once

#include "destinations/adapter.hpp"

#include <functional>
#include <memory>
#include <optional>

#include <nats/nats.h>

namespace trickle::destination::nats {

template <class T>
using Owned = std::unique_ptr<T, void (*)(T *)>;

struct Message {
    std::string subject;
    std::string body;
    /// Names, and values that have no line break. An empty value is left out.
    std::pair<const char *, std::string> headers[2];
};

struct Ack {
    std::uint64_t sequence = 0;
    bool is_duplicate = false;
    /// JetStream's own code, or zero.
    int error = 0;
    std::string text;
    /// Of its message within the burst, from zero.
    std::size_t index = 0;
};

struct Signer {
    const char *seed;
    /// Of the latest signature.
    bool began_with_zero = false;
};

class Client {
  public:
    explicit Client(const Host &host);

    /// Null if there is none.
    Owned<jsStreamInfo> find_stream(const std::string &name);
    Owned<jsStreamInfo> add_stream(jsStreamConfig &config);
    /// The last on a subject that may have wildcards. Null if there is none, or no such stream.
    Owned<natsMsg> last_message(const std::string &stream, const std::string &subject);
    std::size_t max_payload() const { return natsConnection_GetMaxPayload(connection_.get()); }

    /// Publishes without waiting. The acknowledgements of an earlier burst are ignored from then on.
    void begin_burst();
    void publish(const Message &message);
    /// Sends the rest now, which the library would hold for another millisecond.
    void end_burst();
    /// Of one of the burst's messages. In a cluster, a refusal can overtake the acknowledgements of earlier ones.
    Ack next_ack();

  private:
    void configure(natsOptions *options);
    /// Calls `request(error code)` until it does not time out. Returns false if what it asks for is not there.
    bool ask(const std::function<natsStatus(jsErrCode *)> &request) const;

    const Host &host_;
    Signer signer_{host_.option("nkey_seed")};
    Milliseconds slice_ = std::min(host_.timeout(), Milliseconds(2000));
    Owned<natsConnection> connection_{nullptr, natsConnection_Destroy};
    Owned<jsCtx> jetstream_{nullptr, jsCtx_Destroy};
    Owned<natsSubscription> acks_{nullptr, natsSubscription_Destroy};
    std::string inbox_;
    /// Messages are numbered in their reply subjects.
    std::uint64_t published_ = 0;
    std::uint64_t before_burst_ = 0;
};

} // namespace trickle::destination::nats
