#include "destinations/redis/socket.hpp"

#include <cstring>
#include <utility>

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/x509v3.h>
#include <sys/socket.h>
#include <unistd.h>

namespace trickle::destination::redis {

namespace {

/// The queue is the process's, so it is left empty for the server's own use of OpenSSL.
[[noreturn]] void fail_in_tls(const char *what) {
    const char *reason = ERR_reason_error_string(ERR_get_error());
    ERR_clear_error();
    throw Failure(std::string(what) + ": " + (reason ? reason : "the connection was closed, or a file cannot be read"));
}

} // namespace

void Socket::Descriptor::reset(int next) {
    if (int old = std::exchange(number, next); old >= 0)
        close(old);
}

Socket::Socket(const Host &host, const Url &url, bool is_secure) : host_(host) {
    Clock::time_point deadline = Clock::now() + host.timeout();
    connect(url, deadline);
    if (is_secure)
        secure(url, deadline);
}

void Socket::connect(const Url &url, Clock::time_point deadline) {
    addrinfo wanted{.ai_socktype = SOCK_STREAM}, *found = nullptr;
    if (int error = getaddrinfo(url.host.c_str(), url.port.empty() ? "6379" : url.port.c_str(), &wanted, &found))
        throw Failure("could not look up " + url.host + ": " + gai_strerror(error));
    std::unique_ptr<addrinfo, void (*)(addrinfo *)> addresses(found, freeaddrinfo);
    int error = 0, yes = 1;
    for (const addrinfo *address = found; address; address = address->ai_next) {
        socket_.reset(socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
        error =
            socket_.number >= 0 && ::connect(socket_.number, address->ai_addr, address->ai_addrlen) == 0 ? 0 : errno;
        if (socklen_t size = sizeof error; error == EINPROGRESS) {
            host_.await(socket_.number, TRICKLE_WRITABLE, deadline);
            getsockopt(socket_.number, SOL_SOCKET, SO_ERROR, &error, &size);
        }
        if (error == 0)
            return void(setsockopt(socket_.number, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes));
    }
    throw Failure(std::string("could not connect: ") + std::strerror(error));
}

void Socket::secure(const Url &url, Clock::time_point deadline) {
    context_.reset(SSL_CTX_new(TLS_client_method()));
    SSL_CTX *context = context_.get();
    const char *authority = host_.option("ca_file"), *certificate = host_.option("cert_file"),
               *key = host_.option("key_file");
    if (!context || !SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION) ||
        !(authority ? SSL_CTX_load_verify_locations(context, authority, nullptr)
                    : SSL_CTX_set_default_verify_paths(context)))
        fail_in_tls("could not load the certificate authorities");
    // Or a key with a passphrase would have it asked for on the terminal.
    SSL_CTX_set_default_passwd_cb(context, [](char *, int, int, void *) { return 0; });
    if (certificate && (!SSL_CTX_use_certificate_chain_file(context, certificate) ||
                        !SSL_CTX_use_PrivateKey_file(context, key ? key : certificate, SSL_FILETYPE_PEM)))
        fail_in_tls("could not load the client's certificate");
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);

    tls_.reset(SSL_new(context));
    const char *name = url.host.c_str();
    if (!tls_ || !SSL_set_fd(tls_.get(), socket_.number) ||
        !(X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(tls_.get()), name) ||
          (SSL_set1_host(tls_.get(), name) && SSL_set_tlsext_host_name(tls_.get(), name))))
        fail_in_tls("could not set up TLS");
    ERR_clear_error();
    while (!settle(SSL_connect(tls_.get()), 0, deadline)) {
    }
}

bool Socket::settle(long result, int events, Clock::time_point deadline) {
    if (result > 0)
        return true;
    if (tls_) {
        int error = SSL_get_error(tls_.get(), static_cast<int>(result));
        if (error != SSL_ERROR_WANT_READ && error != SSL_ERROR_WANT_WRITE)
            fail_in_tls("TLS has failed");
        events = error == SSL_ERROR_WANT_READ ? TRICKLE_READABLE : TRICKLE_WRITABLE;
    } else if (result == 0 || (errno != EAGAIN && errno != EINTR)) {
        throw Failure(std::string("the connection was lost: ") +
                      (result == 0 ? "the server closed it" : std::strerror(errno)));
    }
    host_.await(socket_.number, events, deadline);
    return false;
}

void Socket::write(std::string_view bytes, Clock::time_point deadline) {
    while (!bytes.empty()) {
        long sent = tls_ ? SSL_write(tls_.get(), bytes.data(), static_cast<int>(bytes.size()))
                         : send(socket_.number, bytes.data(), bytes.size(), MSG_NOSIGNAL);
        if (settle(sent, TRICKLE_WRITABLE, deadline))
            bytes.remove_prefix(sent);
    }
}

std::size_t Socket::read(std::span<char> room, Clock::time_point deadline) {
    for (;;) {
        long got = tls_ ? SSL_read(tls_.get(), room.data(), static_cast<int>(room.size()))
                        : recv(socket_.number, room.data(), room.size(), 0);
        if (settle(got, TRICKLE_READABLE, deadline))
            return got;
    }
}

} // namespace trickle::destination::redis
