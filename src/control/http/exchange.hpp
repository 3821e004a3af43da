// One request and its response, which for a live query goes on for as long as the client stays.
#pragma once

#include "control/http/caller.hpp"

#include <microhttpd.h>

namespace trickle::http {

inline constexpr std::string_view socket_path = "/live";
inline constexpr std::size_t max_body_size = std::size_t{16} * 1024;

class Exchange final : public Caller {
  public:
    /// Once the headers are in.
    Exchange(std::uint64_t id, MHD_Connection *connection, const char *method, const char *path,
             std::string_view cors_origins);

    int fault() const override;
    /// Whether it needs no database: a page, or a browser's question about CORS.
    bool is_static() const;
    /// Whether it asks for a WebSocket.
    bool is_upgrade() const { return call.path == socket_path; }
    /// The URL's argument, for a token that names no database.
    std::string database_name() const { return value(MHD_GET_ARGUMENT_KIND, "database"); }

    /// Queues the response for `reply`, or for a static request its page.
    MHD_Result respond();
    MHD_Result upgrade(MHD_UpgradeHandler handler, void *argument);
    void suspend();
    void resume();
    /// Makes the library find the connection broken.
    void cut_off();

    void conclude() override { resume(); }
    void begin_stream() override { send("retry: 1000\n\n"); }
    void send_news(std::string_view body) override { send(body.empty() ? ": keep-alive\n\n" : body); }
    void send_waiting() override { send(": waiting\n\n"); }
    void end_stream(const Reply &failure) override;
    bool is_ready() const override { return unsent() == 0 && !is_closing_; }
    std::size_t unsent() const { return unsent_.size() - sent_; }
    bool is_closing() const { return is_closing_; }

    bool is_dispatched = false;
    /// It would hold a connection, and too few are left.
    bool is_surplus = false;
    /// Of a stream: since when it has had something unsent.
    Clock::time_point behind_since;

  private:
    std::string value(MHD_ValueKind kind, const char *name) const;
    int socket() const;
    int fault_of_upgrade() const;
    void send(std::string_view text);
    void close_when_sent() { is_closing_ = true, resume(); }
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
