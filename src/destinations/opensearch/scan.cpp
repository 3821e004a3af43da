#include "destinations/opensearch/scan.hpp"

#include "destinations/text.hpp"

namespace trickle::destination::opensearch {

namespace {

/// Where the string, or the object, that begins here ends.
std::size_t end_of(std::string_view json, std::size_t at) {
    bool is_in_string = false;
    for (int depth = 0; at < json.size(); at++) {
        if (json[at] == '"')
            is_in_string = !is_in_string;
        else if (is_in_string)
            at += json[at] == '\\';
        else
            depth += (json[at] == '{') - (json[at] == '}');
        if (!is_in_string && depth == 0)
            return at + 1;
    }
    throw Failure("it does not answer as OpenSearch would");
}

/// Takes the hits' documents out of a page, and leaves each one's number in its place. A parser would round their
/// numbers, or refuse them.
std::string cut_sources(std::string_view page, std::vector<std::string> &sources) {
    constexpr std::string_view label = R"("_source":)";
    std::string rest;
    for (std::size_t at; (at = page.find('"')) != std::string_view::npos;) {
        bool is_source = page.substr(at).starts_with(label);
        std::size_t end = is_source ? at + label.size() : end_of(page, at);
        rest += page.substr(0, end);
        page.remove_prefix(end);
        if (is_source) {
            rest += std::to_string(sources.size());
            std::size_t start = page.find('{');
            end = end_of(page, start);
            sources.emplace_back(page.substr(start, end - start));
            page.remove_prefix(end);
        }
    }
    return rest += page;
}

/// A replica may lag behind a refresh, and by default a search passes over a shard that is down.
constexpr const char *whole_search =
    "/_search?preference=_primary&allow_partial_search_results=false&ignore_unavailable=true";

/// `failed` does not count the shards that are down.
void require_whole(const Json &page) {
    Json shards = page["_shards"];
    if (!page["hits"] || page["timed_out"].is_true() || shards["failed"].number() > 0 ||
        shards["successful"].number() != shards["total"].number())
        throw Failure("a search has failed in part");
}

} // namespace

void refresh(Http &http, const std::string &index) {
    if (http.send({"POST", "/" + index + "/_refresh?ignore_unavailable=true"})
            .good()
            .json()["_shards"]["failed"]
            .number() > 0)
        throw Failure("some shards could not be refreshed");
}

bool has_documents(Http &http, const std::string &index) {
    refresh(http, index);
    Response response = http.send({"POST", "/" + index + whole_search, R"({"size": 1, "_source": false})"}).good();
    require_whole(response.json());
    return !response.json()["hits"]["hits"].items().empty();
}

Response search_all(Http &http, const std::string &index) {
    refresh(http, index);
    Response response = http.send({"POST", "/" + index + whole_search, R"({"size": 10000})"}).good();
    require_whole(response.json());
    return response;
}

void scan_index(const Host &host, Http &http, const std::string &index) {
    refresh(http, index);
    std::string body = R"({"size": 500, "sort": ["_doc"]})";
    for (std::string path = "/" + index + whole_search + "&scroll=5m";; path = "/_search/scroll?scroll=5m") {
        Response response = http.send({.method = "POST", .path = path, .body = body, .is_parsed = false}).good();
        std::vector<std::string> sources;
        response.parsed.Parse<rapidjson::kParseIterativeFlag>(cut_sources(response.body, sources).c_str());
        Json page = response.json();
        require_whole(page);
        std::vector<Json> hits = page["hits"]["hits"].items();
        for (const Json &hit : hits) {
            std::string id = hit["_id"].text(),
                        source = hit["_source"] ? std::move(sources.at(hit["_source"].number())) : "";
            host.found({.id = {id.c_str(), id.size()}, .document = {source.c_str(), source.size()}});
        }
        append_json_string(body = R"({"scroll_id": )", page["_scroll_id"].text());
        body += '}';
        if (hits.empty())
            return page["_scroll_id"] ? void(http.send({"DELETE", "/_search/scroll", body})) : void();
    }
}

} // namespace trickle::destination::opensearch
