#include "control/http/jwt_keys.hpp"

#include "core/error.hpp"

#include <algorithm>
#include <array>
#include <openssl/core_names.h>
#include <openssl/pem.h>
#include <rapidjson/document.h>
#include <span>

namespace trickle::http {

namespace {

using Value = rapidjson::Value;

constexpr std::size_t max_keys = 32;
/// In bytes. The least are those of RFC 7518, and the greatest is OpenSSL's.
constexpr std::size_t min_secret_size = 32, min_modulus_size = 256, max_modulus_size = 2048, coordinate_size = 32;
constexpr std::string_view pem_start = "-----BEGIN";
constexpr const char *forms_hint = "Give an array of keys, each a shared secret, a public key in PEM, or a JWK.";
constexpr const char *kinds_hint = "Use a shared secret with HS256, an RSA key with RS256, or a P-256 key with ES256.";

[[noreturn]] void refuse(const std::string &problem, const char *hint) {
    throw core::Error("22023", "invalid value for \"keys\" in the options: " + problem, hint);
}

[[noreturn]] void refuse_private_key() {
    refuse("a key is private", "Give the public key. The private one stays with whoever signs the tokens.");
}

std::uint8_t *bytes_of(std::string &text) {
    return reinterpret_cast<std::uint8_t *>(text.data());
}

JwtKey key_for(std::string_view algorithm, cjose_jwk_t *material) {
    if (material == nullptr)
        refuse("a key is damaged", "Copy it again from its source.");
    return {algorithm, decltype(JwtKey::material)(material)};
}

JwtKey hmac_key(std::string secret) {
    if (secret.size() < min_secret_size)
        refuse("a shared secret is shorter than 32 bytes", "Make one with: openssl rand -base64 32");
    return key_for("HS256", cjose_jwk_create_oct_spec(bytes_of(secret), secret.size(), nullptr));
}

JwtKey rsa_key(std::string modulus, std::string exponent) {
    for (std::string *number : {&modulus, &exponent})
        number->erase(0, number->find_first_not_of('\0'));
    if (modulus.size() < min_modulus_size || modulus.size() > max_modulus_size)
        refuse("an RSA key has too few or too many bits", "Use a key of 2048 to 16384 bits.");
    // With an exponent of 1, anyone could sign.
    if (exponent.empty() || exponent == "\1" || (exponent.back() & 1) == 0)
        return key_for("RS256", nullptr);
    cjose_jwk_rsa_keyspec parts = {};
    parts.n = bytes_of(modulus), parts.nlen = modulus.size();
    parts.e = bytes_of(exponent), parts.elen = exponent.size();
    return key_for("RS256", cjose_jwk_create_RSA_spec(&parts, nullptr));
}

JwtKey p256_key(std::string x, std::string y) {
    bool is_whole = !x.empty() && !y.empty() && std::max(x.size(), y.size()) <= coordinate_size;
    cjose_jwk_ec_keyspec parts = {CJOSE_JWK_EC_P_256, nullptr, 0, bytes_of(x), x.size(), bytes_of(y), y.size()};
    return key_for("ES256", is_whole ? cjose_jwk_create_EC_spec(&parts, nullptr) : nullptr);
}

/// Big-endian. Empty if the key has none of that name.
std::string number_in(const EVP_PKEY *key, const char *name) {
    BIGNUM *found = nullptr;
    EVP_PKEY_get_bn_param(key, name, &found);
    Owned<BIGNUM, BN_free> number(found);
    std::string bytes(found ? BN_num_bytes(found) : 0, '\0');
    if (found)
        BN_bn2bin(found, bytes_of(bytes));
    return bytes;
}

/// Of a certificate, only the key counts.
Owned<EVP_PKEY, EVP_PKEY_free> public_key_in(const std::string &pem) {
    // OpenSSL would otherwise ask at the terminal.
    pem_password_cb *no_password = [](char *, int, int, void *) { return -1; };
    Owned<BIO, BIO_free> source(BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())));
    if (!source)
        throw std::bad_alloc();
    if (pem.find("CERTIFICATE-----") == std::string::npos)
        return Owned<EVP_PKEY, EVP_PKEY_free>(PEM_read_bio_PUBKEY(source.get(), nullptr, no_password, nullptr));
    Owned<X509, X509_free> certificate(PEM_read_bio_X509(source.get(), nullptr, no_password, nullptr));
    return Owned<EVP_PKEY, EVP_PKEY_free>(certificate ? X509_get_pubkey(certificate.get()) : nullptr);
}

JwtKey from_pem(const std::string &pem) {
    if (pem.find("PRIVATE KEY-----") != std::string::npos)
        refuse_private_key();
    auto key = public_key_in(pem);
    if (!key || pem.find(pem_start) != pem.rfind(pem_start))
        refuse("a key in PEM cannot be read", "Give one public key or one certificate, with its line breaks.");
    if (EVP_PKEY_is_a(key.get(), "RSA"))
        return rsa_key(number_in(key.get(), OSSL_PKEY_PARAM_RSA_N), number_in(key.get(), OSSL_PKEY_PARAM_RSA_E));
    std::array<char, 64> curve = {};
    if (!EVP_PKEY_get_group_name(key.get(), curve.data(), curve.size() - 1, nullptr) ||
        std::string_view(curve.data()) != SN_X9_62_prime256v1)
        refuse("a key is of a kind that is not supported", kinds_hint);
    return p256_key(number_in(key.get(), OSSL_PKEY_PARAM_EC_PUB_X), number_in(key.get(), OSSL_PKEY_PARAM_EC_PUB_Y));
}

/// A public key that was taken for a secret would let anyone sign. So this refuses what looks like one: JSON, OpenSSH's
/// form, and the body of a PEM file.
JwtKey from_secret(const std::string &secret) {
    std::string_view start(secret);
    start.remove_prefix(std::min(start.find_first_not_of(" \t\r\n"), start.size()));
    if (secret.find(pem_start) != std::string::npos || secret.find("\"kty\"") != std::string::npos ||
        std::ranges::any_of(std::array{"MII", "MFkw", "LS0tLS1CRUdJT", "ssh-", "ecdsa-", "http://", "https://"},
                            [&](const char *prefix) { return start.starts_with(prefix); }))
        refuse("a shared secret looks like a public key, or the address of one",
               "Give a public key as whole PEM, or as a JWK that is an object and not a string. Nothing is fetched.");
    return hmac_key(secret);
}

std::optional<std::string> member(const Value &object, const char *name) {
    auto found = object.FindMember(name);
    if (found == object.MemberEnd())
        return std::nullopt;
    if (!found->value.IsString())
        refuse(std::string("a key's \"") + name + "\" is not a string", forms_hint);
    return found->value.GetString();
}

JwtKey from_jwk(const Value &jwk) {
    auto bytes = [&](const char *name) { return from_base64url(member(jwk, name).value_or("")); };
    std::optional<std::string> type = member(jwk, "kty");
    if (!type)
        refuse(R"(a key has none of "kty", "secret" and "pem")", forms_hint);
    if (jwk.HasMember("d"))
        refuse_private_key();
    if (type == "oct")
        return hmac_key(bytes("k"));
    if (type == "RSA")
        return rsa_key(bytes("n"), bytes("e"));
    if (type != "EC" || member(jwk, "crv") != "P-256")
        refuse("a key is of a kind that is not supported", kinds_hint);
    return p256_key(bytes("x"), bytes("y"));
}

JwtKey from_object(const Value &object) {
    std::optional<std::string> secret = member(object, "secret"), pem = member(object, "pem");
    JwtKey key = pem ? from_pem(*pem) : secret ? from_secret(*secret) : from_jwk(object);
    if (std::optional<std::string> algorithm = member(object, "alg"); algorithm && *algorithm != key.algorithm)
        refuse("a key's \"alg\" is not supported, or is not for its kind of key", kinds_hint);
    key.id = member(object, "kid");
    return key;
}

void add_key(std::vector<JwtKey> &keys, const Value &given) {
    if (keys.size() == max_keys)
        refuse("there are more than 32 keys", "Leave out those that sign no more tokens.");
    if (given.IsString()) {
        std::string text = given.GetString();
        keys.push_back(text.find(pem_start) != std::string::npos ? from_pem(text) : from_secret(text));
    } else if (!given.IsObject()) {
        refuse("a key is neither a string nor an object", forms_hint);
    } else if (member(given, "use").value_or("sig") == "sig") {
        // A provider's set may have keys for encryption too.
        keys.push_back(from_object(given));
    }
}

} // namespace

std::vector<JwtKey> read_jwt_keys(std::string_view json) {
    rapidjson::Document document;
    if (document.Parse<rapidjson::kParseIterativeFlag>(json.data(), json.size()).HasParseError())
        refuse("it cannot be read", forms_hint);
    const Value &given = document.IsObject() && document.HasMember("keys") ? document["keys"] : document;
    std::vector<JwtKey> keys;
    for (const Value &each : given.IsArray() ? std::span(given.Begin(), given.End()) : std::span(&given, 1))
        add_key(keys, each);
    if (keys.empty())
        refuse("there is no key for signatures", forms_hint);
    return keys;
}

std::string from_base64url(std::string_view text) {
    constexpr std::string_view alphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
    if (text.empty() || text.size() % 4 == 1 || text.find_first_not_of(alphabet) != std::string_view::npos)
        return {};
    std::uint8_t *bytes = nullptr;
    std::size_t size = 0;
    if (!cjose_base64url_decode(text.data(), text.size(), &bytes, &size, nullptr))
        throw std::bad_alloc();
    Owned<std::uint8_t, free> owner(bytes);
    return {reinterpret_cast<const char *>(bytes), size};
}

} // namespace trickle::http
