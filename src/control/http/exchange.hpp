// One request and its response, which for a live query goes on for as long as the client stays.
#pragma once

#include "control/http/clock.hpp"
#include "control/http/wire.hpp"

#include <microhttpd.h>
#include <optional>

namespace trickle::http {

inline constexpr std::size_t max_body_size = std::size_t{16} * 1024;

class Exchange {
  public:
    /// Once the headers are in.
    Exchange(std::uint64_t id, MHD_Connection *connection, const char *method, const char *path,
             std::string_view cors_origins);

    /// The status with which to refuse it, from its form alone. Zero if there is none.
    int fault() const;
    /// Whether it needs no database: a page, or a browser's question about CORS.
    bool is_static() const;
    bool is_live() const { return call.path.starts_with(control::live_path); }
    /// The one that its access token names; zero if it has no such token.
    std::uint32_t database() const;

    /// Queues the response for `reply`, or for a static request its page.
    MHD_Result respond();
    void suspend();
    void resume();
    /// Makes the library find the connection broken.
    void cut_off();

    // For a stream.
    void send(std::string_view text);
    std::size_t unsent() const { return unsent_.size() - sent_; }
    void close_when_sent() { is_closing_ = true, resume(); }
    bool is_closing() const { return is_closing_; }

    const std::uint64_t id;
    Call call = {};
    /// For a stream, the latest.
    std::optional<Reply> reply;
    /// How many jobs it waits for.
    int jobs = 0;
    bool is_dispatched = false;
    bool is_stream = false;
    /// Its token was not known to be good when it came.
    bool is_stranger = true;
    Clock::time_point poll_at;
    /// Of a stream: its last poll could not be answered, as for a lock.
    bool is_held_up = false;
    /// Of a stream: since when it has had something unsent.
    Clock::time_point behind_since;

  private:
    std::string value(MHD_ValueKind kind, const char *name) const;
    int socket() const;
    MHD_Response *make_response(unsigned &status);
    static ssize_t read_stream(void *self, std::uint64_t, char *buffer, std::size_t size);

    MHD_Connection *connection_;
    /// Empty unless the request is from another origin, and may be.
    std::string allowed_origin_;
    bool is_suspended_ = false;
    bool is_closing_ = false;
    std::string unsent_;
    std::size_t sent_ = 0;
};

/// For a refusal that is the module's own.
Reply refusal(int status);

} // namespace trickle::http
