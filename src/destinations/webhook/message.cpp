#include "destinations/webhook/message.hpp"

#include "destinations/base64.hpp"
#include "destinations/text.hpp"

#include <cstdio>
#include <ctime>
#include <memory>

#include <openssl/evp.h>

namespace trickle::destination::webhook {

namespace {

constexpr const char *operation_names[] = {"INSERT", "UPDATE", "DELETE", "TRUNCATE"};

const char *json_of(bool flag) {
    return flag ? "true" : "false";
}

std::string commit_time_of(const TrickleRecord &record) {
    constexpr std::int64_t million = 1'000'000;
    std::time_t seconds = record.committed_at / million;
    std::tm parts;
    if (record.committed_at <= 0 || !gmtime_r(&seconds, &parts))
        return "null";
    char text[64];
    std::size_t size = std::strftime(text, sizeof text, "\"%Y-%m-%dT%H:%M:%S", &parts);
    std::snprintf(text + size, sizeof text - size, ".%06dZ\"", static_cast<int>(record.committed_at % million));
    return text;
}

void append_change(std::string &out, const TrickleRecord &record, std::string_view names, OldRows old_rows) {
    append_json_string(out += R"({"change_id": )", view(record.change_id));
    out.append(R"(, "ordinal": )").append(std::to_string(record.ordinal));
    out.append(R"(, "part": )").append(std::to_string(record.part));
    out.append(R"(, "op": ")").append(operation_names[record.operation]) += '"';
    out += names;
    bool is_delete = record.operation == TRICKLE_DELETE;
    if (record.key.data)
        out.append(R"(, "key": )").append(view(record.key));
    TrickleText old = old_rows == OldRows::Kept ? record.old_document : TrickleText{};
    old = is_delete && record.document.data ? record.document : old;
    if (old.data)
        out.append(R"(, "old": )").append(view(old));
    if (record.document.data && !is_delete)
        out.append(R"(, "new": )").append(view(record.document));
    out += '}';
}

/// `names` has the members that name each target.
void append_transaction(std::string &out, std::span<const std::string> names, Records records, OldRows old_rows) {
    const TrickleRecord &first = records.front();
    out.append(R"({"stream_position": )").append(std::to_string(first.position));
    out.append(R"(, "xid": )").append(first.xid != 0 ? std::to_string(first.xid) : "null");
    out.append(R"(, "committed_at": )").append(commit_time_of(first));
    out.append(R"(, "is_snapshot": )").append(json_of(first.xid == 0 && (first.flags & TRICKLE_RECORD_OF_SNAPSHOT)));
    out.append(R"(, "is_last": )").append(json_of(records.back().flags & TRICKLE_RECORD_ENDS_TRANSACTION));
    out += R"(, "changes": [)";
    for (const TrickleRecord &record : records)
        if (record.operation != TRICKLE_COMMIT)
            append_change(out += &record == &first ? "" : ", ", record, names[record.target], old_rows);
    out += "]}";
}

} // namespace

Message::Message(const Host &host, const TrickleBatch &batch, Records records, OldRows old_rows) {
    std::vector<std::string> names;
    for (const TrickleTarget &target : host.targets()) {
        append_json_string(names.emplace_back(R"(, "relation": )"), target.source);
        append_json_string(names.back() += R"(, "target": )", target.name);
    }
    constexpr std::size_t room_for_members = 200;
    std::size_t size = 0;
    for (const TrickleRecord &record : records)
        size += record.key.size + record.document.size + record.old_document.size + room_for_members;
    body.reserve(size);
    body.append(R"({"type": "trickle.changes", "timestamp": )").append(commit_time_of(records.back()));
    append_json_string(body += R"(, "data": {"sync": )", host.sync.name);
    body.append(R"(, "seed": )").append(std::to_string(batch.seed));
    body.append(R"(, "is_replay": )").append(json_of(batch.is_repair)).append(R"(, "transactions": [)");
    for (Records rest = records; !rest.empty();) {
        auto end = std::ranges::upper_bound(rest, rest.front().position, {}, &TrickleRecord::position);
        append_transaction(body += rest.size() == records.size() ? "" : ", ", names, {rest.begin(), end}, old_rows);
        rest = {end, rest.end()};
    }
    body += "]}}";
    id = "msg_" + std::to_string(batch.seed) + "_" + std::to_string(records.front().position) + "_" + hash_of(body);
}

std::string Message::signature(std::string_view key, std::string_view timestamp) const {
    std::unique_ptr<EVP_PKEY, void (*)(EVP_PKEY *)> secret(
        EVP_PKEY_new_raw_private_key(EVP_PKEY_HMAC, nullptr, as_bytes(key), key.size()), EVP_PKEY_free);
    std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX *)> signer(EVP_MD_CTX_new(), EVP_MD_CTX_free);
    std::string head = (id + ".").append(timestamp) + ".", digest(EVP_MAX_MD_SIZE, '\0');
    std::size_t size = digest.size();
    if (!secret || !signer || !EVP_DigestSignInit(signer.get(), nullptr, EVP_sha256(), nullptr, secret.get()) ||
        !EVP_DigestSignUpdate(signer.get(), head.data(), head.size()) ||
        !EVP_DigestSignUpdate(signer.get(), body.data(), body.size()) ||
        !EVP_DigestSignFinal(signer.get(), as_room(digest), &size))
        throw Failure("OpenSSL could not sign the request");
    return "v1," + base64_of({digest.data(), size});
}

std::optional<std::string> key_of(std::string_view secret) {
    constexpr std::string_view prefix = "whsec_";
    constexpr int min_size = 24, max_size = 64;
    if (!secret.starts_with(prefix))
        return std::nullopt;
    secret.remove_prefix(prefix.size());
    std::string key(secret.size(), '\0');
    // OpenSSL counts the padding, and passes over what other decoders would refuse.
    int size = EVP_DecodeBlock(as_room(key), as_bytes(secret), static_cast<int>(secret.size())) -
               static_cast<int>(std::ranges::count(secret, '='));
    if (size < min_size || size > max_size)
        return std::nullopt;
    key.resize(size);
    return base64_of(key) == secret ? std::optional(key) : std::nullopt;
}

} // namespace trickle::destination::webhook
