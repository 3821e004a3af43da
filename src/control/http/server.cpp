// The module's entry point, and its dealings with libmicrohttpd. The library runs in the caller's loop, with no thread.
#include "control/http/channels.hpp"
#include "core/error.hpp"

#include <arpa/inet.h>
#include <cstdarg>
#include <cstring>
#include <utility>
#include <algorithm>

namespace trickle::http {

namespace {

/// For sending a whole request, and for taking any part of a response.
constexpr auto client_patience = 5s;
/// For a request's line and headers, and the response's.
constexpr std::size_t connection_memory = std::size_t{32} * 1024;
/// For all streams together. Past it, nothing more is fetched, and the clients that hold it up are cut off.
constexpr std::size_t max_unsent = std::size_t{32} * 1024 * 1024;

class Server final : public control::HttpServer {
  public:
    explicit Server(const control::HttpSettings &settings)
        : dispatcher_(settings), cors_origins_(settings.cors_origins),
          // Streams leave some connections for the dashboard and the metrics.
          max_streams_(settings.max_connections - std::min(settings.max_connections / 2, 32)),
          certificate_(settings.certificate), key_(settings.key) {
        sockaddr_in four = {AF_INET, htons(settings.port)};
        sockaddr_in6 six = {AF_INET6, htons(settings.port)};
        bool is_six = inet_pton(AF_INET6, settings.address, &six.sin6_addr) == 1;
        if (!is_six && inet_pton(AF_INET, settings.address, &four.sin_addr) != 1)
            throw core::Error("F0000", "trickle.http_address is not an IP address",
                              "Give one such as 127.0.0.1, 0.0.0.0 or ::1.");
        if (certificate_.empty() != key_.empty())
            throw core::Error("F0000", "TLS needs both a certificate and a key",
                              "Set trickle.http_certificate_file and trickle.http_key_file.");

        bool has_tls = !key_.empty();
        MHD_OptionItem options[] = {
            {MHD_OPTION_SOCK_ADDR, 0, is_six ? static_cast<void *>(&six) : &four},
            {MHD_OPTION_CONNECTION_LIMIT, settings.max_connections, nullptr},
            {MHD_OPTION_CONNECTION_MEMORY_LIMIT, connection_memory, nullptr},
            {MHD_OPTION_CONNECTION_TIMEOUT, client_patience.count(), nullptr},
            {MHD_OPTION_LISTEN_BACKLOG_SIZE, 4096, nullptr},
            {has_tls ? MHD_OPTION_HTTPS_MEM_CERT : MHD_OPTION_END, 0, certificate_.data()},
            {MHD_OPTION_HTTPS_MEM_KEY, 0, key_.data()},
            {MHD_OPTION_HTTPS_PRIORITIES, 0, const_cast<char *>("NORMAL:-VERS-TLS1.0:-VERS-TLS1.1")},
            {MHD_OPTION_END, 0, nullptr}};
        unsigned flags = MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME | MHD_ALLOW_UPGRADE | MHD_USE_ERROR_LOG |
                         (is_six ? MHD_USE_DUAL_STACK : 0) | (has_tls ? MHD_USE_TLS : 0);
        daemon_ = MHD_start_daemon(flags, settings.port, nullptr, nullptr, on_request, this, MHD_OPTION_EXTERNAL_LOGGER,
                                   on_log, this, MHD_OPTION_NOTIFY_COMPLETED, on_completion, this,
                                   MHD_OPTION_NOTIFY_CONNECTION, on_connection, this, MHD_OPTION_ARRAY, options,
                                   MHD_OPTION_END);
        if (daemon_ == nullptr)
            throw core::Error("F0000", std::string(first_complaint_, strcspn(first_complaint_, "\n")),
                              "Check the settings trickle.http_*.");
        if (!channels_.include(MHD_get_daemon_info(daemon_, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd)) {
            MHD_stop_daemon(daemon_);
            throw std::bad_alloc();
        }
    }

    int descriptor() const override { return channels_.descriptor(); }

    long run() override {
        MHD_run(daemon_);
        bool has_closed = channels_.run();
        dispatcher_.tend(bound_unsent());
        // The library's own timeout is for silence, which a byte now and then would get around.
        Clock::time_point now = Clock::now();
        std::erase_if(reading_, [&](const auto &entry) {
            return now > entry.second &&
                   (shutdown(MHD_get_connection_info(entry.first, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd,
                             SHUT_RDWR),
                    true);
        });
        // The library frees a connection that has been closed in its next run.
        long longest = has_closed ? 0 : std::clamp<long>((dispatcher_.next_poll() - now) / 1ms + 1, 1, 200);
        MHD_UNSIGNED_LONG_LONG timeout = 0;
        return MHD_get_timeout(daemon_, &timeout) == MHD_YES ? std::min(static_cast<long>(timeout), longest) : longest;
    }

    std::span<const control::Job> waiting_jobs() override { return dispatcher_.waiting_jobs(); }
    void start(std::uint64_t job) override { dispatcher_.start(job); }
    void finish(std::uint64_t job, Outcome outcome, std::string_view answer) override {
        dispatcher_.finish(job, outcome, answer);
    }

    void destroy() override {
        channels_.close_all();
        // The library cannot stop while it has a suspended connection.
        for (const auto &[id, exchange] : exchanges_)
            exchange->is_upgrade() ? exchange->resume() : exchange->cut_off();
        MHD_stop_daemon(daemon_);
        delete this;
    }

  private:
    ~Server() = default;

    /// Returns whether there is room for more.
    bool bound_unsent() {
        std::size_t unsent = channels_.unsent();
        for (const auto &[id, exchange] : exchanges_)
            unsent += exchange->unsent();
        if (unsent <= max_unsent)
            return true;
        Clock::time_point long_ago = Clock::now() - 1s;
        for (const auto &[id, exchange] : exchanges_)
            if (exchange->unsent() > 0 && exchange->behind_since < long_ago)
                exchange->cut_off();
        channels_.cut_off_slow(long_ago);
        return false;
    }

    Exchange &open(MHD_Connection *connection, const char *method, const char *path) {
        auto made = std::make_unique<Exchange>(dispatcher_.new_id(), connection, method, path, cors_origins_);
        Exchange &exchange = *made;
        exchanges_[exchange.id] = std::move(made);
        if (exchange.is_live() || exchange.is_upgrade())
            exchange.is_surplus = ++streams_ > max_streams_;
        dispatcher_.add(exchange, exchange.database_name());
        return exchange;
    }

    static void on_upgrade(void *self, MHD_Connection *, void *state, const char *early, std::size_t early_size,
                           MHD_socket socket, MHD_UpgradeResponseHandle *handle) noexcept {
        auto &server = *static_cast<Server *>(self);
        std::unique_ptr<WebSocket> made;
        try {
            made = std::make_unique<WebSocket>(socket, handle, std::string_view(early, early_size));
            handle = nullptr;
            server.channels_.add(
                std::make_unique<Channel>(server.dispatcher_, *static_cast<Exchange *>(state), std::move(made)));
        } catch (const std::exception &) {
            if (handle)
                MHD_upgrade_action(handle, MHD_UPGRADE_ACTION_CLOSE);
        }
    }

    MHD_Result take_request(MHD_Connection *connection, Exchange *exchange, std::string_view upload) {
        if (exchange->is_dispatched)
            return exchange->is_closing() ? MHD_NO : exchange->respond();
        if (exchange->call.method == "POST")
            exchange->call.argument += upload;
        // A body that comes in chunks cannot be answered before it is over.
        if (!upload.empty() && exchange->fault() != 413)
            return MHD_YES;
        reading_.erase(connection);
        exchange->is_dispatched = true;
        if (exchange->fault() == 0 && exchange->is_upgrade())
            return exchange->upgrade(on_upgrade, this);
        if (exchange->fault() != 0 || !exchange->is_static())
            dispatcher_.dispatch(*exchange);
        if (!upload.empty())
            return MHD_NO;
        return exchange->jobs == 0 || exchange->fault() == 413 ? exchange->respond() : (exchange->suspend(), MHD_YES);
    }

    static MHD_Result on_request(void *self, MHD_Connection *connection, const char *path, const char *method,
                                 const char *, const char *upload, std::size_t *upload_size, void **state) noexcept
        try {
        auto &server = *static_cast<Server *>(self);
        auto *exchange = static_cast<Exchange *>(*state);
        if (exchange == nullptr) {
            *state = exchange = &server.open(connection, method, path);
            if (exchange->fault() != 413)
                return MHD_YES;
        }
        return server.take_request(connection, exchange, {upload, std::exchange(*upload_size, 0)});
    } catch (const std::exception &) {
        return MHD_NO;
    }

    static void on_completion(void *self, MHD_Connection *connection, void **state,
                              MHD_RequestTerminationCode) noexcept {
        auto &server = *static_cast<Server *>(self);
        if (const auto *exchange = static_cast<Exchange *>(std::exchange(*state, nullptr))) {
            server.streams_ -= exchange->is_live() || exchange->is_upgrade();
            server.dispatcher_.remove(*exchange);
            server.exchanges_.erase(std::uint64_t{exchange->id});
        }
        on_connection(self, connection, nullptr, MHD_CONNECTION_NOTIFY_STARTED);
    }

    static void on_connection(void *self, MHD_Connection *connection, void **,
                              MHD_ConnectionNotificationCode code) noexcept try {
        auto &reading = static_cast<Server *>(self)->reading_;
        if (code == MHD_CONNECTION_NOTIFY_STARTED)
            reading[connection] = Clock::now() + client_patience;
        else
            reading.erase(connection);
    } catch (const std::exception &) {
        // It still has the library's timeout.
    }

    /// Once it runs, what it has to say is about clients, who must not be able to fill the log.
    __attribute__((format(printf, 2, 0))) static void on_log(void *self, const char *format,
                                                             va_list arguments) noexcept {
        if (auto &server = *static_cast<Server *>(self); server.first_complaint_[0] == '\0')
            vsnprintf(server.first_complaint_, sizeof server.first_complaint_, format, arguments);
    }

    Dispatcher dispatcher_;
    std::string cors_origins_;
    std::map<std::uint64_t, std::unique_ptr<Exchange>> exchanges_;
    Channels channels_;
    std::size_t streams_ = 0, max_streams_;
    std::string certificate_;
    std::string key_;
    MHD_Daemon *daemon_ = nullptr;
    /// The connections whose next request is not all there, and by when it has to be.
    std::unordered_map<MHD_Connection *, Clock::time_point> reading_;
    char first_complaint_[200] = "";
};

} // namespace

extern "C" __attribute__((visibility("default"))) control::HttpServer *
trickle_http_open(const control::HttpSettings &settings) {
    return new Server(settings);
}

} // namespace trickle::http
