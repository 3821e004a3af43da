// The keys of a token issuer, from a shared secret, PEM or a JWK to what cjose verifies with.
//
// Call nothing of cjose's that builds JSON, such as cjose_header_new() or cjose_jwk_to_json(). Those call Jansson's
// json_object(), and the loader would give them the server's function of that name.
#pragma once

#include <cjose/cjose.h>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace trickle::http {

template <auto release>
struct Release {
    void operator()(auto *object) const { release(object); }
};
template <class T, auto release>
using Owned = std::unique_ptr<T, Release<release>>;

struct JwtKey {
    /// The only one that it is used with.
    std::string_view algorithm;
    Owned<cjose_jwk_t, cjose_jwk_release> material;
    std::optional<std::string> id = {};
};

/// Throws core::Error for anything that is not a key fit for use.
std::vector<JwtKey> read_jwt_keys(std::string_view json);

/// Empty unless it is base64url, without padding.
std::string from_base64url(std::string_view text);

} // namespace trickle::http
