// JSON over HTTP, by libcurl.
#pragma once

#include "destinations/adapter.hpp"

#include <memory>
#include <vector>

#include <curl/curl.h>
#include <rapidjson/document.h>

namespace trickle::destination::opensearch {

/// A JSON value of an answer. Whatever is absent, or of another kind than is asked for, reads as empty.
class Json {
  public:
    explicit Json(const rapidjson::Value *value = nullptr) : value_(value) {}

    explicit operator bool() const { return value_ != nullptr; }
    Json operator[](std::string_view name) const;
    std::string text() const {
        return value_ && value_->IsString() ? std::string(value_->GetString(), value_->GetStringLength()) : "";
    }
    std::int64_t number() const { return value_ && value_->IsInt64() ? value_->GetInt64() : 0; }
    bool is_true() const { return value_ && value_->IsTrue(); }
    std::vector<Json> items() const;
    std::vector<std::pair<std::string, Json>> members() const;

    /// For an object with an error's type and reason.
    std::string as_error() const;

  private:
    const rapidjson::Value *value_;
};

struct Response {
    long status = 0;
    std::string body;
    rapidjson::Document parsed;

    Json json() const { return Json(&parsed); }
    bool is_good() const { return status >= 200 && status < 300; }
    /// Throws unless it is.
    Response &&good() &&;
};

struct Request {
    const char *method;
    /// Encoded, and with its query.
    std::string path;
    std::string_view body = {};
    /// Zero for the sync's.
    Milliseconds timeout = {};
    /// It lets the host work meanwhile.
    bool is_busy = false;
    bool is_parsed = true;
};

class Http {
  public:
    explicit Http(const Host &host);
    Http(const Http &) = delete;
    ~Http() { curl_multi_remove_handle(multi_.get(), easy_.get()); }

    Response send(const Request &request);

  private:
    void add_header(const std::string &line);
    CURLcode transfer(const Request &request);

    const Host &host_;
    std::string base_;
    char error_[CURL_ERROR_SIZE] = "";
    std::unique_ptr<curl_slist, void (*)(curl_slist *)> headers_{nullptr, curl_slist_free_all};
    std::unique_ptr<CURLM, CURLMcode (*)(CURLM *)> multi_{curl_multi_init(), curl_multi_cleanup};
    std::unique_ptr<CURL, void (*)(CURL *)> easy_{curl_easy_init(), curl_easy_cleanup};
};

} // namespace trickle::destination::opensearch
