// JSON over HTTP.
#pragma once

#include "destinations/curl/client.hpp"

#include <vector>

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

struct Response : curl::Answer {
    rapidjson::Document parsed;

    Json json() const { return Json(&parsed); }
    /// Throws unless it is good.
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

    Response send(const Request &request);

  private:
    curl::Client client_;
    std::string base_;
};

} // namespace trickle::destination::opensearch
