// Where the core meets the HTTP module. The module is ordinary C++ that speaks HTTP and never calls the server. It
// turns requests into jobs, which the core has a process of the right database answer. The two are built together, so
// this is no public ABI.
//
// A job's message is calls, one after the other, and its answer is a reply to each of the first so many. Both are
// fields as pg/values/packing.hpp writes them.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace trickle::control {

/// An access token begins with this, its database's OID and another underscore.
inline constexpr std::string_view access_token_prefix = "trk_";
inline constexpr std::string_view live_path = "/live/";
/// The methods of two calls that no request has. One is for a subscription on a WebSocket, and has the client's message
/// as its argument. The other says that the client of a stream has gone.
inline constexpr std::string_view subscribe_method = "SUBSCRIBE", leave_method = "LEAVE";
/// A reply of this type opens a stream. With the status 503, its call is held up and is to be made again.
inline constexpr std::string_view event_stream_type = "text/event-stream";

/// In this and in a reply, what is absent is empty. `Text` is a view on one side, and a string on the other.
template <class Text>
struct Call {
    Text method;
    Text path;
    Text client;
    Text access_token;
    /// The body of a POST; else the URL's one argument that the path takes.
    Text argument;
    /// Where a stream goes on: Last-Event-ID, or what the reply before has given.
    Text place;
    /// Not zero if the module has refused it with this status, so that it is only to be recorded.
    std::int64_t refusal;
    /// Negative if a refusal is not to be recorded. Else how many were not, since the last that was.
    std::int64_t unrecorded;
    /// It continues a stream from a resume token that a handler gave.
    std::int64_t is_poll;

    template <class Visit>
    void each_field(Visit visit) {
        visit(method), visit(path), visit(client), visit(access_token), visit(argument), visit(place);
        visit(refusal), visit(unrecorded), visit(is_poll);
    }
};

/// A signal that changes when a stream has more, and its count before that.
struct Watch {
    std::uint32_t signal;
    std::uint32_t count;
};

template <class Text>
struct Reply {
    std::int64_t status;
    Text content_type;
    Text body;
    /// The rest is for a stream: where it goes on, and an array of Watch.
    Text place;
    Text watches;

    template <class Visit>
    void each_field(Visit visit) {
        visit(status), visit(content_type), visit(body), visit(place), visit(watches);
    }
};

struct Job {
    std::uint64_t id;
    std::uint32_t database;
    /// It runs a user's query, or changes something.
    bool may_be_slow;
    /// It refreshes or repairs something.
    bool is_long;
    std::int64_t waited_milliseconds;
    std::string_view message;
};

/// It keeps none of the strings.
struct HttpSettings {
    const char *address;
    int port;
    int max_connections;
    int requests_per_second;
    const char *cors_origins;
    /// PEM. Empty without TLS.
    const char *certificate;
    const char *key;
    // These cannot fail.
    std::uint32_t (*read_signal)(std::uint32_t number) noexcept;
    /// Changes after any stream's signal has.
    std::uint32_t (*count_news)() noexcept;
    /// Those in which to record a refusal that names no database. Zero is none.
    std::span<const std::uint32_t> (*databases)() noexcept;
    /// The one whose token issuers a JWT is checked by: that of this name, or with none the only one. Else zero.
    std::uint32_t (*issuing_database)(std::string_view name) noexcept;
};

/// Its functions throw only for lack of memory.
class HttpServer {
  public:
    /// Readable when run() has something to do.
    virtual int descriptor() const = 0;
    /// Returns within how many milliseconds to call it again.
    virtual long run() = 0;

    /// Oldest first. Valid until the next run().
    virtual std::span<const Job> waiting_jobs() = 0;
    /// Its message lasts until it is finished.
    virtual void start(std::uint64_t job) = 0;
    enum class Outcome { Answered, NoDatabase, Unavailable };
    virtual void finish(std::uint64_t job, Outcome outcome, std::string_view answer) = 0;

    virtual void destroy() = 0;

  protected:
    ~HttpServer() = default;
};

/// trickle_http_open(). It throws if it cannot listen.
using OpenHttpServer = HttpServer *(*)(const HttpSettings &settings);

} // namespace trickle::control
