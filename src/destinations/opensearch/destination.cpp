// OpenSearch: a document for each row, written in bulk under the batch's version. The checkpoint is a document in an
// index of its own, which moves once every item has been seen to succeed.
#include "destinations/opensearch/indexes.hpp"
#include "destinations/opensearch/scan.hpp"
#include "destinations/options.hpp"
#include "destinations/text.hpp"

#include <algorithm>

namespace trickle::destination::opensearch {

namespace {

constexpr const char *checkpoints = "/trickle-checkpoints";
constexpr long bad_request = 400, not_found = 404, conflict = 409, too_large = 413, overloaded = 429;

class Connection {
  public:
    explicit Connection(const Host &host) : host_(host) {}

    Checkpoint read_checkpoint();
    Occupancy inspect(std::uint32_t target);
    void claim(const TrickleClaim &claim);
    bool write(const TrickleBatch &batch);
    void scan(std::uint32_t target) { scan_index(host_, http_, in_path(indexes_.index_of(target))); }
    void look_up(std::uint32_t target, std::span<const TrickleRecord> keys) {
        look_up_documents(host_, http_, in_path(indexes_.index_of(target)), keys);
    }
    std::string list_keys(std::uint32_t target, const std::string &cursor) {
        return list_ids(host_, http_, in_path(indexes_.index_of(target)), cursor);
    }
    void swap_in(const char *expected);

  private:
    using Records = std::vector<const TrickleRecord *>;

    /// The checkpoint's document, as it was last seen.
    struct Stored {
        std::string text;
        std::int64_t token = 0;
        std::vector<std::string> indexes;
        /// The query that makes a write depend on its being so still.
        std::string condition = "op_type=create";
    };

    std::string path_of(bool is_staged) const;
    void load();
    void require(const char *expected);
    std::string document_with(const char *text, bool is_staged) const;
    void store(const char *text);
    void truncate(std::uint32_t target);
    Response send_bulk(const Records &records, const TrickleBatch &batch);
    bool write_rows(Records records, const TrickleBatch &batch);

    const Host &host_;
    Http http_{host_};
    Indexes indexes_{host_, http_};
    Stored stored_;
    /// The indexes that inspect() has reported on.
    std::vector<std::string> seen_;
    bool has_claimed_ = false;
};

std::string condition_of(const Json &answer) {
    return "if_seq_no=" + std::to_string(answer["_seq_no"].number()) +
           "&if_primary_term=" + std::to_string(answer["_primary_term"].number());
}

/// The alias has gone, or its index.
bool says_fenced(const Json &error) {
    return error["type"].text() == "index_not_found_exception" ||
           error["type"].text() == "invalid_index_name_exception";
}

std::string Connection::path_of(bool is_staged) const {
    return checkpoints + std::string(is_staged ? "/_doc/staged-" : "/_doc/live-") + in_path(host_.sync.name);
}

void Connection::load() {
    Response response = http_.send({"GET", path_of(host_.sync.is_staged) + "?preference=_primary"});
    stored_ = {};
    // A 404 with anything else in it is from something in between.
    if (response.status == not_found && (response.json()["found"] || says_fenced(response.json()["error"])))
        return;
    Response found = std::move(response).good();
    Json source = found.json()["_source"];
    stored_ = {source["checkpoint"].text(), source["token"].number(), {}, condition_of(found.json())};
    for (const Json &index : source["indexes"].items())
        stored_.indexes.push_back(index.text());
}

void Connection::require(const char *expected) {
    if (stored_.text != expected && TRICKLE_DISPLACED + stored_.text != expected)
        throw Fenced();
}

std::string Connection::document_with(const char *text, bool is_staged) const {
    std::string indexes;
    for (std::uint32_t target = 0; target < host_.targets().size(); target++)
        if (!is_staged || !host_.targets()[target].is_left_out)
            append_json_string(indexes += indexes.empty() ? "" : ", ", indexes_.index_of(target));
    return R"({"checkpoint": ")" + std::string(text) + R"(", "token": )" + std::to_string(stored_.token) +
           R"(, "indexes": [)" + indexes + "]}";
}

void Connection::store(const char *text) {
    auto put = [&] {
        return http_.send({"PUT", path_of(host_.sync.is_staged) + "?" + stored_.condition,
                           document_with(text, host_.sync.is_staged)});
    };
    Response response = put();
    // A repair writes it again as it was.
    if (Stored before = stored_; response.status == conflict) {
        load();
        require(before.text.c_str());
        stored_.token = before.token;
        response = put();
    }
    if (response.status == conflict)
        throw Fenced();
    stored_.condition = condition_of(std::move(response).good().json());
    stored_.text = text;
}

Checkpoint Connection::read_checkpoint() {
    load();
    Checkpoint found{stored_.text};
    std::vector<std::string> others = stored_.indexes;
    std::vector<std::uint32_t> listed;
    for (std::uint32_t target = 0; target < host_.targets().size(); target++)
        if (std::erase(others, indexes_.index_of(target)) > 0 && !host_.targets()[target].is_left_out)
            listed.push_back(target);
    auto is_intact = [&](const std::string &index) { return indexes_.is_intact(index, stored_.token); };
    // The checkpoint is that of another generation.
    if (!others.empty())
        return {stored_.text, std::ranges::all_of(others, is_intact)};
    for (std::uint32_t target : listed)
        if (!is_intact(indexes_.index_of(target)))
            found.lost_targets.push_back(target);
    found.is_intact = found.lost_targets.empty();
    if (host_.sync.is_staged)
        return found;
    for (std::uint32_t target : listed) {
        Indexes::Showing showing = indexes_.showing(target);
        if (showing.other && !found.is_intact)
            return {TRICKLE_DISPLACED + stored_.text};
        // Someone has taken the alias away, and a new claim puts it back.
        if (!showing.own && has_claimed_)
            throw Fenced();
    }
    return found;
}

/// An index is of the sync whose checkpoint lists it, and one with this generation's number needs no such proof.
Occupancy Connection::inspect(std::uint32_t target) {
    std::vector<std::string> indexes = indexes_.in_place_of(target);
    if (indexes.empty())
        return {};
    seen_.insert(seen_.end(), indexes.begin(), indexes.end());
    Response all = search_all(http_, checkpoints + 1);
    Occupancy found{.is_own = true};
    for (const std::string &index : indexes) {
        bool has_rows = has_documents(http_, in_path(index)), is_own = index == indexes_.index_of(target),
             is_staged = false;
        for (const Json &hit : all.json()["hits"]["hits"].items()) {
            if (std::ranges::count(hit["_source"]["indexes"].items(), index, &Json::text) == 0)
                continue;
            std::string id = hit["_id"].text(), sync = id.substr(id.find('-') + 1);
            if (sync == host_.sync.name) {
                is_own = true;
                is_staged |= id.starts_with("staged-");
            } else {
                found.other_sync = sync;
                found.other_checkpoint = hit["_source"]["checkpoint"].text();
            }
        }
        found.is_own &= is_own || !has_rows;
        // No reader has seen what a rebuild of this sync has staged.
        found.has_rows |= has_rows && !is_staged;
    }
    found.is_own &= found.other_sync.empty();
    return found;
}

void Connection::claim(const TrickleClaim &claim) {
    load();
    require(claim.expected);
    if (stored_.text.empty()) {
        Response made = http_.send({"PUT", checkpoints,
                                    R"({"settings": {"number_of_shards": 1, "auto_expand_replicas": "0-2"}, )"
                                    R"("mappings": {"enabled": false}})"});
        if (made.json()["error"]["type"].text() != "resource_already_exists_exception")
            std::move(made).good();
    }
    indexes_.take(claim.token, !host_.sync.is_staged, false, [&](const std::string &index) {
        return claim.may_displace || std::ranges::count(stored_.indexes, index) > 0 ||
               std::ranges::count(seen_, index) > 0;
    });
    stored_.token = claim.token;
    store(claim.next);
    has_claimed_ = true;
}

void Connection::truncate(std::uint32_t target) {
    std::string alias = in_path(indexes_.writer_alias(target, stored_.token));
    refresh(http_, alias);
    Response response = http_.send({"POST", "/" + alias + "/_delete_by_query?scroll_size=5000&preference=_primary",
                                    R"({"query": {"match_all": {}}})", long_timeout});
    if (says_fenced(response.json()["error"]))
        throw Fenced();
    Response done = std::move(response).good();
    // Its answer does not tell of a shard that is down.
    if (done.json()["timed_out"].is_true() || !done.json()["failures"].items().empty() || has_documents(http_, alias))
        throw Failure("some documents of " + indexes_.index_of(target) + " could not be deleted");
}

Response Connection::send_bulk(const Records &records, const TrickleBatch &batch) {
    std::vector<std::string> heads;
    for (std::uint32_t target = 0; target < host_.targets().size(); target++)
        heads.push_back(R"(":{"_index":")" + indexes_.writer_alias(target, stored_.token) +
                        R"(","version_type":"external_gte","version":)" + std::to_string(batch.version) + R"(,"_id":)");
    std::string body;
    for (const TrickleRecord *record : records) {
        body.append(record->operation == TRICKLE_DELETE ? "{\"delete" : "{\"index").append(heads[record->target]);
        append_json_string(body, view(record->id));
        body += "}}\n";
        if (record->operation != TRICKLE_DELETE)
            body.append(view(record->document)) += '\n';
    }
    return http_.send(
        {.method = "POST",
         .path = "/_bulk?require_alias=true&filter_path=error,items.*.status,items.*.error.type,items.*.error.reason",
         .body = body,
         .is_busy = true});
}

/// Returns whether none was rejected.
bool Connection::write_rows(Records records, const TrickleBatch &batch) {
    bool is_clean = true;
    auto reject = [&](const TrickleRecord *record, const std::string &reason) {
        host_.reject(record - batch.records, reason);
        is_clean = false;
    };
    Clock::time_point deadline = Clock::now() + host_.timeout();
    for (Milliseconds backoff(50); !records.empty(); backoff *= 2) {
        Response response = send_bulk(records, batch);
        if (auto middle = records.begin() + std::ssize(records) / 2; response.status == too_large) {
            if (records.size() == 1)
                return reject(records[0], "the document is larger than http.max_content_length"), false;
            is_clean &= write_rows({records.begin(), middle}, batch);
            return write_rows({middle, records.end()}, batch) && is_clean;
        }
        if (response.status != overloaded) {
            Response done = std::move(response).good();
            std::vector<Json> items = done.json()["items"].items();
            if (items.size() != records.size())
                throw Failure("it has not answered for each document");
            Records again;
            for (std::size_t i = 0; i < items.size(); i++) {
                Json item = items[i][records[i]->operation == TRICKLE_DELETE ? "delete" : "index"],
                     error = item["error"];
                long status = item["status"].number();
                if (says_fenced(error))
                    throw Fenced();
                if (status == overloaded)
                    again.push_back(records[i]);
                // Our own versions only grow, so a conflict is with someone else's.
                else if (status == conflict ||
                         (status == bad_request && error["type"].text() != "index_closed_exception"))
                    reject(records[i], error.as_error());
                else if (error || status == 0)
                    throw Failure("HTTP status " + std::to_string(status) + " for a document, " + error.as_error());
            }
            records = again;
        }
        if (!records.empty() && Clock::now() + backoff > deadline)
            throw Failure("it is overloaded, or its disk is full: HTTP status 429");
        host_.pause(records.empty() ? Milliseconds() : backoff);
    }
    return is_clean;
}

bool Connection::write(const TrickleBatch &batch) {
    require(batch.expected);
    Records rows;
    for (const TrickleRecord &record : records_of(batch))
        if (!(record.flags & TRICKLE_RECORD_SUPERSEDED))
            record.operation == TRICKLE_TRUNCATE ? truncate(record.target) : rows.push_back(&record);
    if (!write_rows(std::move(rows), batch))
        return false;
    if (batch.next)
        store(batch.next);
    return true;
}

/// The live checkpoint decides. If the aliases do not follow here, they do at the next claim.
void Connection::swap_in(const char *expected) {
    load();
    require(expected);
    for (std::uint32_t target = 0; target < host_.targets().size(); target++)
        refresh(http_, in_path(indexes_.index_of(target)));
    auto always = [](const std::string &) { return true; };
    // Or with this token, the indexes that are left out would count as gone.
    if (std::ranges::any_of(host_.targets(), &TrickleTarget::is_left_out))
        indexes_.take(stored_.token, false, true, always);
    http_.send({"PUT", path_of(false), document_with(expected, false)}).good();
    indexes_.take(stored_.token, true, true, always);
    http_.send({"DELETE", path_of(true)}).good();
}

const char *check_url(const char *text) {
    std::optional<Url> url = Url::parse(text);
    bool is_sound = url && (url->scheme == "http" || url->scheme == "https");
    return is_sound ? nullptr : "Write it as in https://host:9200. Credentials go in a user mapping.";
}

constexpr TrickleOption options[] = {{"url", TRICKLE_OPTION_REQUIRED, check_url},
                                     ca_file_option,
                                     user_option,
                                     password_option,
                                     token_option,
                                     cert_file_option,
                                     key_file_option,
                                     {}};

constexpr TrickleDestination destination = describe<Connection>(
    TRICKLE_IDEMPOTENT_UPSERTS | TRICKLE_DELETES | TRICKLE_RECONCILIATION | TRICKLE_ALIAS_SWAP | TRICKLE_PARTIAL_SWAP,
    TRICKLE_FORMAT_JSON, options);

} // namespace

} // namespace trickle::destination::opensearch

const TrickleDestination *trickle_destination() {
    return &trickle::destination::opensearch::destination;
}
