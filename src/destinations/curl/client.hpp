// HTTP by libcurl, for the add-ons that speak it.
#pragma once

#include "destinations/adapter.hpp"

#include <memory>
#include <vector>

#include <curl/curl.h>

namespace trickle::destination::curl {

struct Request {
    const char *method;
    std::string url;
    std::string_view body = {};
    /// Whole lines, besides the content type and the user mapping's login.
    std::vector<std::string> headers = {};
    /// Zero for the sync's.
    Milliseconds timeout = {};
    /// It lets the host work meanwhile.
    bool is_busy = false;
    /// Only the beginning of the answer's body is wanted.
    bool is_glanced_at = false;
};

struct Answer {
    long status = 0;
    std::string body;
    /// Zero unless it has a Retry-After.
    std::chrono::seconds retry_after = {};

    bool is_good() const { return status >= 200 && status < 300; }
};

/// It sends JSON, logs in by the user mapping, verifies TLS, and follows no redirect.
class Client {
  public:
    explicit Client(const Host &host);
    Client(const Client &) = delete;
    ~Client() { curl_multi_remove_handle(multi_.get(), easy_.get()); }

    /// Throws if no answer comes.
    Answer send(const Request &request);

  private:
    void add_header(const std::string &line);
    CURLcode transfer(const Request &request);

    const Host &host_;
    char error_[CURL_ERROR_SIZE] = "";
    std::unique_ptr<curl_slist, void (*)(curl_slist *)> headers_{nullptr, curl_slist_free_all};
    std::unique_ptr<CURLM, CURLMcode (*)(CURLM *)> multi_{curl_multi_init(), curl_multi_cleanup};
    std::unique_ptr<CURL, void (*)(CURL *)> easy_{curl_easy_init(), curl_easy_cleanup};
};

} // namespace trickle::destination::curl
