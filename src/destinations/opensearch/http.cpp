#include "destinations/opensearch/http.hpp"

#include "destinations/text.hpp"

namespace trickle::destination::opensearch {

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

Http::Http(const Host &host) : client_(host) {
    Url::of(host.option("url"));
    for (base_ = host.option("url"); base_.ends_with('/');)
        base_.pop_back();
}

Response Http::send(const Request &request) {
    Response response{
        client_.send({request.method, base_ + request.path, request.body, {}, request.timeout, request.is_busy})};
    if ((request.is_parsed || !response.is_good()) &&
        response.parsed.Parse<rapidjson::kParseIterativeFlag>(response.body.c_str()).HasParseError() &&
        response.is_good())
        throw Failure("it does not answer as OpenSearch would");
    return response;
}

} // namespace trickle::destination::opensearch
