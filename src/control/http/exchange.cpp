#include "control/http/exchange.hpp"

#include "control/http/pages.hpp"

#include <algorithm>
#include <netdb.h>
#include <openssl/evp.h>
#include <openssl/sha.h>
#include <strings.h>
#include <utility>

namespace trickle::http {

namespace {

constexpr std::string_view client_script = "/trickle-live.js";

/// Null for a path that is no route.
const char *method_for(std::string_view path) {
    if (path == "/api/action")
        return "POST";
    bool is_read = path == "/metrics" || path == "/api/overview" || path == "/api/table" ||
                   path.starts_with(control::live_path) || path == socket_path || find_page(path);
    return is_read ? "GET" : nullptr;
}

std::string address_of(MHD_Connection *connection) {
    const sockaddr *address = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CLIENT_ADDRESS)->client_addr;
    char text[NI_MAXHOST] = "";
    getnameinfo(address, address->sa_family == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in), text, sizeof text,
                nullptr, 0, NI_NUMERICHOST);
    return text;
}

bool is_listed(std::string_view origin, std::string_view list) {
    for (std::size_t start = 0; (start = list.find_first_not_of(", ", start)) != std::string_view::npos;) {
        std::string_view item = list.substr(start, list.find_first_of(", ", start) - start);
        if (item == "*" || item == origin)
            return true;
        start += item.size();
    }
    return false;
}

} // namespace

Reply refusal(int status) {
    std::pair<const char *, const char *> words = {"the server is busy, or has no process to answer with",
                                                   "Try again."};
    if (status == MHD_HTTP_UNAUTHORIZED)
        words = {"the request has no valid access token",
                 "Get one from trickle.create_access_token(), and send it as Authorization: Bearer. A JWT takes at "
                 "most 8 kB, and needs a token issuer, and ?database= if several databases have one."};
    else if (status == MHD_HTTP_NOT_FOUND)
        words = {"there is no such route", "The routes are /, /metrics and /live/NAME."};
    else if (status == MHD_HTTP_METHOD_NOT_ALLOWED)
        words = {"the route does not take that method", "Actions are POST, and the rest GET."};
    else if (status == MHD_HTTP_UPGRADE_REQUIRED)
        words = {"this route is for a WebSocket", "Open one, or read /live/NAME."};
    else if (status == MHD_HTTP_FORBIDDEN)
        words = {"pages of that origin may not follow live queries", "Add it to trickle.http_cors_origins."};
    else if (status == 413)
        words = {"the body is larger than 16 kB", "Send only the members of one action."};
    else if (status == MHD_HTTP_TOO_MANY_REQUESTS)
        words = {"there have been too many requests", "Slow down, or raise trickle.http_requests_per_second."};
    return {status, "application/json",
            std::string(R"({"sqlstate":null,"message":")") + words.first + R"(","hint":")" + words.second + "\"}"};
}

Exchange::Exchange(std::uint64_t id, MHD_Connection *connection, const char *method, const char *path,
                   std::string_view cors_origins)
    : Caller(id), connection_(connection) {
    call = {method, path, address_of(connection)};
    constexpr std::string_view scheme = "Bearer ";
    if (std::string header = value(MHD_HEADER_KIND, "Authorization");
        strncasecmp(header.c_str(), scheme.data(), scheme.size()) == 0)
        call.access_token = header.substr(scheme.size());
    // EventSource can send no header. Elsewhere a token is kept out of URLs, and so out of logs.
    else if (is_live())
        call.access_token = value(MHD_GET_ARGUMENT_KIND, "access_token");
    if (call.method == "GET")
        call.argument = value(MHD_GET_ARGUMENT_KIND, is_live() ? "parameters" : "name");
    call.place = value(MHD_HEADER_KIND, "Last-Event-ID");
    if (std::string origin = value(MHD_HEADER_KIND, "Origin");
        (is_live() || is_upgrade() || call.path == client_script) && is_listed(origin, cors_origins))
        allowed_origin_ = origin;
}

std::string Exchange::value(MHD_ValueKind kind, const char *name) const {
    const char *found = MHD_lookup_connection_value(connection_, kind, name);
    return found ? found : "";
}

int Exchange::socket() const {
    return MHD_get_connection_info(connection_, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

bool Exchange::is_static() const {
    return call.method == "OPTIONS" ? is_live()
                                    : (call.method == "GET" || call.method == "HEAD") && find_page(call.path);
}

/// A browser lets any page open a WebSocket, and leaves it to the server to look at the origin.
int Exchange::fault_of_upgrade() const {
    if (call.method != "GET" || strcasecmp(value(MHD_HEADER_KIND, "Upgrade").c_str(), "websocket") != 0 ||
        value(MHD_HEADER_KIND, "Sec-WebSocket-Version") != "13" || value(MHD_HEADER_KIND, "Sec-WebSocket-Key").empty())
        return MHD_HTTP_UPGRADE_REQUIRED;
    std::string origin = value(MHD_HEADER_KIND, "Origin");
    bool is_own = origin.empty() || origin.ends_with("://" + value(MHD_HEADER_KIND, "Host"));
    return is_own || !allowed_origin_.empty() ? 0 : MHD_HTTP_FORBIDDEN;
}

MHD_Result Exchange::upgrade(MHD_UpgradeHandler handler, void *argument) {
    // RFC 6455, section 4.2.2.
    std::string key = value(MHD_HEADER_KIND, "Sec-WebSocket-Key") + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
    unsigned char digest[SHA_DIGEST_LENGTH], accept[2 * SHA_DIGEST_LENGTH];
    EVP_EncodeBlock(accept, SHA1(reinterpret_cast<const unsigned char *>(key.data()), key.size(), digest),
                    sizeof digest);
    MHD_Response *response = MHD_create_response_for_upgrade(handler, argument);
    if (response == nullptr)
        return MHD_NO;
    MHD_add_response_header(response, "Upgrade", "websocket");
    MHD_add_response_header(response, "Sec-WebSocket-Accept", reinterpret_cast<const char *>(accept));
    MHD_Result result = MHD_queue_response(connection_, MHD_HTTP_SWITCHING_PROTOCOLS, response);
    MHD_destroy_response(response);
    return result;
}

int Exchange::fault() const {
    if (call.argument.size() > max_body_size ||
        strtoull(value(MHD_HEADER_KIND, "Content-Length").c_str(), nullptr, 10) > max_body_size)
        return 413;
    if (is_static())
        return 0;
    if (is_surplus)
        return MHD_HTTP_SERVICE_UNAVAILABLE;
    if (is_upgrade())
        return fault_of_upgrade();
    if (database == 0)
        return MHD_HTTP_UNAUTHORIZED;
    const char *method = method_for(call.path);
    return method == nullptr ? MHD_HTTP_NOT_FOUND : call.method != method ? MHD_HTTP_METHOD_NOT_ALLOWED : 0;
}

MHD_Response *Exchange::make_response(unsigned &status) {
    if (reply)
        status = reply->status;
    if (is_stream) {
        // Or the kernel would take megabytes for a client that reads none of them.
        int buffer_size = 64 * 1024;
        setsockopt(socket(), SOL_SOCKET, SO_SNDBUF, &buffer_size, sizeof buffer_size);
        return MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, 4096, read_stream, this, nullptr);
    }
    std::string_view body = reply                      ? reply->body
                            : call.method == "OPTIONS" ? std::string_view("")
                                                       : find_page(call.path)->body;
    return MHD_create_response_from_buffer(body.size(), const_cast<char *>(body.data()),
                                           reply ? MHD_RESPMEM_MUST_COPY : MHD_RESPMEM_PERSISTENT);
}

MHD_Result Exchange::respond() {
    unsigned status = call.method == "OPTIONS" ? MHD_HTTP_NO_CONTENT : MHD_HTTP_OK;
    MHD_Response *response = make_response(status);
    if (response == nullptr)
        return MHD_NO;
    const Page *page = find_page(call.path);
    bool is_shared = !allowed_origin_.empty(), is_preflight = is_shared && call.method == "OPTIONS";
    std::pair<const char *, const char *> headers[] = {
        {"Content-Type", reply  ? reply->content_type.c_str()
                         : page ? page->content_type
                                : nullptr},
        {"Cache-Control", "no-store"},
        {"X-Content-Type-Options", "nosniff"},
        {"Referrer-Policy", "no-referrer"},
        {"Content-Security-Policy",
         "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"},
        // For nginx, which would otherwise hold events back.
        {"X-Accel-Buffering", is_stream ? "no" : nullptr},
        {"WWW-Authenticate", status == MHD_HTTP_UNAUTHORIZED ? "Bearer" : nullptr},
        {"Allow", status == MHD_HTTP_METHOD_NOT_ALLOWED ? method_for(call.path) : nullptr},
        {"Retry-After", status == MHD_HTTP_TOO_MANY_REQUESTS || status == MHD_HTTP_SERVICE_UNAVAILABLE ? "1" : nullptr},
        {"Access-Control-Allow-Origin", is_shared ? allowed_origin_.c_str() : nullptr},
        {"Access-Control-Allow-Headers", is_preflight ? "Authorization, Last-Event-ID" : nullptr},
        {"Access-Control-Max-Age", is_preflight ? "600" : nullptr}};
    for (auto [name, text] : headers)
        if (text)
            MHD_add_response_header(response, name, text);
    MHD_Result result = MHD_queue_response(connection_, status, response);
    MHD_destroy_response(response);
    return result;
}

void Exchange::suspend() {
    if (!std::exchange(is_suspended_, true))
        MHD_suspend_connection(connection_);
}

void Exchange::resume() {
    if (std::exchange(is_suspended_, false))
        MHD_resume_connection(connection_);
}

void Exchange::cut_off() {
    shutdown(socket(), SHUT_RDWR);
    std::string().swap(unsent_);
    sent_ = 0;
    close_when_sent();
}

void Exchange::send(std::string_view text) {
    if (unsent() == 0)
        behind_since = Clock::now();
    unsent_ += text;
    resume();
}

void Exchange::end_stream(const Reply &failure) {
    send("event: FAILED\ndata: " + failure.body + "\n\n");
    close_when_sent();
}

ssize_t Exchange::read_stream(void *self, std::uint64_t, char *buffer, std::size_t size) {
    auto &exchange = *static_cast<Exchange *>(self);
    if (exchange.unsent() == 0)
        return exchange.is_closing_ ? MHD_CONTENT_READER_END_OF_STREAM : (exchange.suspend(), 0);
    size = exchange.unsent_.copy(buffer, size, exchange.sent_);
    exchange.sent_ += size;
    if (exchange.unsent() == 0) {
        std::string().swap(exchange.unsent_);
        exchange.sent_ = 0;
    }
    return static_cast<ssize_t>(size);
}

} // namespace trickle::http
