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

/// Passes the hits to the host.
Response report_page(const Host &host, Http &http, const std::string &path, const std::string &body) {
    Response response = http.send({.method = "POST", .path = path, .body = body, .is_parsed = false}).good();
    std::vector<std::string> sources;
    response.parsed.Parse<rapidjson::kParseIterativeFlag>(cut_sources(response.body, sources).c_str());
    require_whole(response.json());
    for (const Json &hit : response.json()["hits"]["hits"].items()) {
        std::string id = hit["_id"].text(),
                    source = hit["_source"] ? std::move(sources.at(hit["_source"].number())) : "";
        host.found({.id = {id.c_str(), id.size()}, .document = {source.c_str(), source.size()}});
    }
    return response;
}

Response search(Http &http, const std::string &index, const std::string &body) {
    refresh(http, index);
    Response response = http.send({"POST", "/" + index + whole_search, body}).good();
    require_whole(response.json());
    return response;
}

std::int64_t number_of(const Json &hit) {
    return hit["sort"].items().at(0).number();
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
    return !search(http, index, R"({"size": 1, "_source": false})").json()["hits"]["hits"].items().empty();
}

Response search_all(Http &http, const std::string &index) {
    return search(http, index, R"({"size": 10000})");
}

void scan_index(const Host &host, Http &http, const std::string &index) {
    refresh(http, index);
    std::string body = R"({"size": 500, "sort": ["_doc"]})";
    for (std::string path = "/" + index + whole_search + "&scroll=5m";; path = "/_search/scroll?scroll=5m") {
        Response response = report_page(host, http, path, body);
        Json page = response.json();
        append_json_string(body = R"({"scroll_id": )", page["_scroll_id"].text());
        body += '}';
        if (page["hits"]["hits"].items().empty())
            return page["_scroll_id"] ? void(http.send({"DELETE", "/_search/scroll", body})) : void();
    }
}

void look_up_documents(const Host &host, Http &http, const std::string &index, std::span<const TrickleRecord> keys) {
    constexpr std::size_t stride = 500;
    refresh(http, index);
    for (std::size_t first = 0; first < keys.size(); first += stride) {
        std::string body = R"({"size": )" + std::to_string(stride) + R"(, "query": {"ids": {"values": [)";
        for (const TrickleRecord &key : keys.subspan(first, std::min(stride, keys.size() - first)))
            append_json_string(body += &key == &keys[first] ? "" : ",", view(key.id));
        report_page(host, http, "/" + index + whole_search, body + "]}}}");
    }
}

/// A scroll would not last from one call to the next. So it goes down the documents' sequence numbers, which each write
/// raises: one that is written meanwhile is passed over, and cannot keep it from ending.
std::string list_ids(const Host &host, Http &http, const std::string &index, const std::string &cursor) {
    constexpr std::size_t size = 5000;
    Response response =
        search(http, index,
               R"({"_source": false, "sort": [{"_seq_no": "desc"}], "size": )" + std::to_string(size) +
                   (cursor.empty() ? "}" : R"(, "search_after": [)" + std::to_string(std::stoll(cursor)) + "]}"));
    std::vector<Json> hits = response.json()["hits"]["hits"].items();
    bool is_last = hits.size() < size;
    // Each shard counts for itself, so the last number may have more documents.
    std::int64_t last = is_last ? -1 : number_of(hits.back());
    for (const Json &hit : hits)
        if (std::string id = hit["_id"].text(); number_of(hit) > last)
            host.found({.id = {id.c_str(), id.size()}});
    return is_last ? "" : std::to_string(last + 1);
}

} // namespace trickle::destination::opensearch
