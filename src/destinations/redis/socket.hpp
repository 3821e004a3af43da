// A TCP connection, perhaps under TLS, that blocks only in the host's wait. hiredis has no way to end its own waits,
// and Debian's has no TLS.
#pragma once

#include "destinations/adapter.hpp"
#include "destinations/text.hpp"

#include <memory>

#include <openssl/ssl.h>

namespace trickle::destination::redis {

class Socket {
  public:
    Socket(const Host &host, const Url &url, bool is_secure);

    void write(std::string_view bytes, Clock::time_point deadline);
    /// Returns at least one byte.
    std::size_t read(std::span<char> room, Clock::time_point deadline);

  private:
    void connect(const Url &url, Clock::time_point deadline);
    void secure(const Url &url, Clock::time_point deadline);
    /// Waits if the result of a call only says to, and throws if it is a failure. Returns whether it is a success.
    bool settle(long result, int events, Clock::time_point deadline);

    struct Descriptor {
        int number = -1;

        void reset(int next);
        ~Descriptor() { reset(-1); }
    };

    const Host &host_;
    Descriptor socket_;
    std::unique_ptr<SSL_CTX, void (*)(SSL_CTX *)> context_{nullptr, SSL_CTX_free};
    std::unique_ptr<SSL, void (*)(SSL *)> tls_{nullptr, SSL_free};
};

} // namespace trickle::destination::redis
