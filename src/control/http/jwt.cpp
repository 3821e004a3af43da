// Checks the signatures of JWTs. This runs in the workers that answer requests, not in the front.
#include "control/http/jwt_keys.hpp"
#include "control/jwt_module.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <openssl/err.h>
#include <openssl/sha.h>
#include <rapidjson/document.h>
#include <rapidjson/stringbuffer.h>
#include <rapidjson/writer.h>

namespace trickle::http {

namespace {

/// The server shares OpenSSL's queue of errors with us.
struct ClearErrors {
    ClearErrors() = default;
    ClearErrors(const ClearErrors &) = delete;
    ClearErrors &operator=(const ClearErrors &) = delete;
    ~ClearErrors() { ERR_clear_error(); }
};

/// Decoded. Each is empty if it is missing or malformed.
std::array<std::string, 3> parts_of(std::string_view token) {
    std::size_t first = token.find('.'), last = token.rfind('.');
    if (first == last)
        return {};
    return {from_base64url(token.substr(0, first)), from_base64url(token.substr(first + 1, last - first - 1)),
            from_base64url(token.substr(last + 1))};
}

/// The header only chooses among the keys. Its `jwk`, `jku`, `x5c` and `x5u` are never read.
bool is_signed_by(const std::vector<JwtKey> &keys, std::string_view token, const std::string &header_text) {
    rapidjson::Document header;
    header.Parse<rapidjson::kParseIterativeFlag>(header_text.data(), header_text.size());
    // `crit` lists extensions that a verifier must know, and we know none.
    if (header.HasParseError() || !header.IsObject() || header.HasMember("crit"))
        return false;
    Owned<cjose_jws_t, cjose_jws_release> signature(cjose_jws_import(token.data(), token.size(), nullptr));
    if (!signature)
        return false;
    // As cjose reads them, so that it verifies by the algorithm that is compared here.
    const char *algorithm = cjose_header_get(cjose_jws_get_protected(signature.get()), "alg", nullptr);
    const char *id = cjose_header_get(cjose_jws_get_protected(signature.get()), "kid", nullptr);
    return algorithm && std::ranges::any_of(keys, [&](const JwtKey &key) {
               return key.algorithm == algorithm && (!id || !key.id || *key.id == id) &&
                      cjose_jws_verify(signature.get(), key.material.get(), nullptr);
           });
}

/// Every poll of a stream shows its token again. So this remembers, for each text of keys, which tokens they have
/// signed and which not. Neither can change, and an issuer with other keys has another text.
class Verifier {
  public:
    bool verify(std::string_view keys, std::string_view token, const std::string &header) {
        if (key_sets_.size() > max_key_sets || verdict_count_ > max_verdicts) {
            key_sets_.clear();
            verdict_count_ = 0;
        }
        auto set = key_sets_.find(keys);
        if (set == key_sets_.end())
            set = key_sets_.emplace(keys, KeySet{read_jwt_keys(keys)}).first;
        Digest digest;
        if (!SHA256(reinterpret_cast<const unsigned char *>(token.data()), token.size(), digest.data()))
            throw std::bad_alloc();
        auto &verdicts = set->second.verdicts;
        if (auto known = verdicts.find(digest); known != verdicts.end())
            return known->second;
        verdict_count_++;
        return verdicts.emplace(digest, is_signed_by(set->second.keys, token, header)).first->second;
    }

  private:
    static constexpr std::size_t max_key_sets = 256, max_verdicts = 50'000;
    using Digest = std::array<unsigned char, SHA256_DIGEST_LENGTH>;
    struct KeySet {
        std::vector<JwtKey> keys;
        std::map<Digest, bool> verdicts = {};
    };

    std::map<std::string, KeySet, std::less<>> key_sets_;
    std::size_t verdict_count_ = 0;
};

std::string_view keep_until_next_call(std::string text) {
    static std::string kept;
    return kept = std::move(text);
}

} // namespace

extern "C" __attribute__((visibility("default"))) void trickle_http_describe_keys(std::string_view keys,
                                                                                  std::string_view &description) {
    ClearErrors at_end;
    rapidjson::StringBuffer text;
    rapidjson::Writer out(text);
    out.StartArray();
    for (const JwtKey &key : read_jwt_keys(keys)) {
        out.StartObject();
        out.Key("alg");
        out.String(key.algorithm.data(), key.algorithm.size());
        out.Key("kid");
        key.id ? out.String(key.id->c_str()) : out.Null();
        out.EndObject();
    }
    out.EndArray();
    description = keep_until_next_call(text.GetString());
}

extern "C" __attribute__((visibility("default"))) bool
trickle_http_verify(std::string_view keys, std::string_view token, std::string_view &payload) {
    // It is never destroyed, since OpenSSL may have shut down by then.
    static Verifier &verifier = *new Verifier;
    ClearErrors at_end;
    auto [header, claims, signature] = parts_of(token);
    if (header.empty() || claims.empty() || signature.empty() || !verifier.verify(keys, token, header))
        return false;
    payload = keep_until_next_call(std::move(claims));
    return true;
}

static_assert(std::is_same_v<decltype(&trickle_http_describe_keys), control::DescribeKeys>);
static_assert(std::is_same_v<decltype(&trickle_http_verify), control::VerifyJwt>);

} // namespace trickle::http
