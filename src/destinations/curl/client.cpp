#include "destinations/curl/client.hpp"

#include <utility>

namespace trickle::destination::curl {

namespace {

constexpr std::size_t max_response_size = std::size_t{1024} * 1024 * 1024;

std::size_t receive(char *bytes, std::size_t, std::size_t size, void *body) noexcept {
    try {
        return static_cast<std::string *>(body)->append(bytes, size).size() <= max_response_size ? size : 0;
    } catch (const std::bad_alloc &) {
        return 0;
    }
}

std::size_t receive_beginning(char *bytes, std::size_t, std::size_t size, void *body) noexcept {
    constexpr std::size_t enough = 2000;
    return static_cast<std::string *>(body)->size() < enough ? receive(bytes, 1, size, body) : size;
}

} // namespace

Client::Client(const Host &host) : host_(host) {
    CURL *easy = easy_.get();
    if (!easy || !multi_)
        throw std::bad_alloc();
    // A proxy in the server's environment is not the user's to use.
    curl_easy_setopt(easy, CURLOPT_PROXY, "");
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy, CURLOPT_PATH_AS_IS, 1L);
    curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(easy, CURLOPT_UPLOAD_BUFFERSIZE, 1024L * 1024);
    curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, error_);
    curl_easy_setopt(easy, CURLOPT_USERNAME, host.option("user"));
    curl_easy_setopt(easy, CURLOPT_PASSWORD, host.option("password"));
    curl_easy_setopt(easy, CURLOPT_SSLCERT, host.option("cert_file"));
    curl_easy_setopt(easy, CURLOPT_SSLKEY, host.option("key_file"));
    if (const char *authority = host.option("ca_file")) {
        curl_easy_setopt(easy, CURLOPT_CAINFO, authority);
        curl_easy_setopt(easy, CURLOPT_CAPATH, nullptr);
    }
}

void Client::add_header(const std::string &line) {
    if (line.find_first_of("\r\n") != std::string::npos)
        throw Failure("the token has a line break in it");
    curl_slist *longer = curl_slist_append(headers_.get(), line.c_str());
    if (longer == nullptr)
        throw std::bad_alloc();
    if (!headers_)
        headers_.reset(longer);
}

CURLcode Client::transfer(const Request &request) {
    constexpr int glance = 100;
    Milliseconds timeout = request.timeout.count() > 0 ? request.timeout : host_.timeout();
    Clock::time_point deadline = Clock::now() + timeout;
    bool may_lend = request.is_busy;
    for (int running = 1; curl_multi_perform(multi_.get(), &running) == CURLM_OK && running > 0; host_.pause()) {
        curl_off_t sent = 0;
        curl_easy_getinfo(easy_.get(), CURLINFO_SIZE_UPLOAD_T, &sent);
        if (static_cast<std::size_t>(sent) >= request.body.size() && std::exchange(may_lend, false)) {
            host_.meanwhile();
            deadline = Clock::now() + timeout;
        }
        if (Clock::now() > deadline)
            Host::time_out();
        curl_multi_poll(multi_.get(), nullptr, 0, glance, nullptr);
    }
    int left = 0;
    const CURLMsg *done = curl_multi_info_read(multi_.get(), &left);
    return done ? done->data.result : CURLE_FAILED_INIT;
}

Answer Client::send(const Request &request) {
    Answer answer;
    CURL *easy = easy_.get();
    curl_multi_remove_handle(multi_.get(), easy);
    headers_.reset();
    add_header("Content-Type: application/json");
    if (const char *token = host_.option("token"))
        add_header(std::string("Authorization: Bearer ") + token);
    for (const std::string &line : request.headers)
        add_header(line);
    curl_easy_setopt(easy, CURLOPT_HTTPHEADER, headers_.get());
    curl_easy_setopt(easy, CURLOPT_URL, request.url.c_str());
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, request.is_glanced_at ? &receive_beginning : &receive);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, &answer.body);
    curl_easy_setopt(easy, CURLOPT_HTTPGET, 1L);
    if (!request.body.empty()) {
        curl_easy_setopt(easy, CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
        curl_easy_setopt(easy, CURLOPT_POSTFIELDS, request.body.data());
    }
    curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, request.method);
    curl_multi_add_handle(multi_.get(), easy);
    error_[0] = '\0';
    if (CURLcode result = transfer(request); result != CURLE_OK)
        throw Failure(error_[0] != '\0' ? error_ : curl_easy_strerror(result));
    curl_easy_getinfo(easy, CURLINFO_RESPONSE_CODE, &answer.status);
    curl_off_t seconds = 0;
    curl_easy_getinfo(easy, CURLINFO_RETRY_AFTER, &seconds);
    answer.retry_after = std::chrono::seconds(seconds);
    return answer;
}

} // namespace trickle::destination::curl
