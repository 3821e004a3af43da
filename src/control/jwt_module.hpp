// Where the core meets the part of the HTTP module that reads keys and checks signatures. The claims are the core's to
// judge. `keys` is the JSON text of an issuer's option of that name. What is returned lasts until the next call.
#pragma once

#include <string_view>

namespace trickle::control {

/// trickle_http_describe_keys(): a JSON array with each key's `alg` and `kid`. It throws for a key that is not fit for
/// use, and never quotes one.
using DescribeKeys = void (*)(std::string_view keys, std::string_view &description);

/// trickle_http_verify(): whether one of the keys has signed the token. If so, `payload` is what it has signed.
using VerifyJwt = bool (*)(std::string_view keys, std::string_view token, std::string_view &payload);

} // namespace trickle::control
