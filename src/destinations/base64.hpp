// Base64 by OpenSSL, for the add-ons that link it.
#pragma once

#include <string>
#include <string_view>

#include <openssl/evp.h>

namespace trickle::destination {

inline const unsigned char *as_bytes(std::string_view text) {
    return reinterpret_cast<const unsigned char *>(text.data());
}

inline unsigned char *as_room(std::string &text) {
    return reinterpret_cast<unsigned char *>(text.data());
}

inline std::string base64_of(std::string_view bytes) {
    std::string text((bytes.size() + 2) / 3 * 4 + 1, '\0');
    text.resize(EVP_EncodeBlock(as_room(text), as_bytes(bytes), static_cast<int>(bytes.size())));
    return text;
}

} // namespace trickle::destination
