#include "destinations/opensearch/http.hpp"

#include "destinations/text.hpp"

#include <utility>

namespace trickle::destination::opensearch {

namespace {

constexpr std::size_t max_response_size = std::size_t{1024} * 1024 * 1024;

std::size_t receive(char *bytes, std::size_t, std::size_t size, void *body) noexcept {
    try {
        return static_cast<std::string *>(body)->append(bytes, size).size() <= max_response_size ? size : 0;
    } catch (const std::bad_alloc &) {
        return 0;
    }
}

} // namespace

Json Json::operator[](std::string_view name) const {
    if (!value_ || !value_->IsObject())
        return Json();
    auto member = value_->FindMember(rapidjson::Value(rapidjson::StringRef(name.data(), name.size())));
    return Json(member == value_->MemberEnd() ? nullptr : &member->value);
}

std::vector<Json> Json::items() const {
    std::vector<Json> all;
    for (rapidjson::SizeType i = 0; value_ && value_->IsArray() && i < value_->Size(); i++)
        all.emplace_back(&(*value_)[i]);
    return all;
}

std::vector<std::pair<std::string, Json>> Json::members() const {
    std::vector<std::pair<std::string, Json>> all;
    for (rapidjson::SizeType i = 0; value_ && value_->IsObject() && i < value_->MemberCount(); i++)
        all.emplace_back(Json(&value_->MemberBegin()[i].name).text(), &value_->MemberBegin()[i].value);
    return all;
}

std::string Json::as_error() const {
    return (*this)["type"] ? (*this)["type"].text() + ": " + (*this)["reason"].text() : text();
}

Response &&Response::good() && {
    if (!is_good())
        throw Failure("HTTP status " + std::to_string(status) +
                      (json()["error"] ? ", " + json()["error"].as_error() : ""));
    return std::move(*this);
}

Http::Http(const Host &host) : host_(host) {
    Url::of(host.option("url"));
    for (base_ = host.option("url"); base_.ends_with('/');)
        base_.pop_back();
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
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(easy, CURLOPT_USERNAME, host.option("user"));
    curl_easy_setopt(easy, CURLOPT_PASSWORD, host.option("password"));
    curl_easy_setopt(easy, CURLOPT_SSLCERT, host.option("cert_file"));
    curl_easy_setopt(easy, CURLOPT_SSLKEY, host.option("key_file"));
    if (const char *authority = host.option("ca_file")) {
        curl_easy_setopt(easy, CURLOPT_CAINFO, authority);
        curl_easy_setopt(easy, CURLOPT_CAPATH, nullptr);
    }
    add_header("Content-Type: application/json");
    if (const char *token = host.option("token"))
        add_header(std::string("Authorization: Bearer ") + token);
    curl_easy_setopt(easy, CURLOPT_HTTPHEADER, headers_.get());
}

void Http::add_header(const std::string &line) {
    if (line.find_first_of("\r\n") != std::string::npos)
        throw Failure("the token has a line break in it");
    curl_slist *longer = curl_slist_append(headers_.get(), line.c_str());
    if (longer == nullptr)
        throw std::bad_alloc();
    if (!headers_)
        headers_.reset(longer);
}

CURLcode Http::transfer(const Request &request) {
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

Response Http::send(const Request &request) {
    Response response;
    CURL *easy = easy_.get();
    curl_multi_remove_handle(multi_.get(), easy);
    curl_easy_setopt(easy, CURLOPT_URL, (base_ + request.path).c_str());
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, &response.body);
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
    curl_easy_getinfo(easy, CURLINFO_RESPONSE_CODE, &response.status);
    if ((request.is_parsed || !response.is_good()) &&
        response.parsed.Parse<rapidjson::kParseIterativeFlag>(response.body.c_str()).HasParseError() &&
        response.is_good())
        throw Failure("it does not answer as OpenSearch would");
    return response;
}

} // namespace trickle::destination::opensearch
