#include "destinations/text.hpp"

#include <algorithm>
#include <stdexcept>

#include <xxhash.h>

namespace trickle::destination {

namespace {

constexpr std::string_view hex_digits = "0123456789abcdef";

void append_hex(std::string &out, unsigned char byte) {
    out += hex_digits[byte >> 4];
    out += hex_digits[byte & 0xf];
}

} // namespace

std::optional<Url> Url::parse(std::string_view text) {
    auto is_odd = [](unsigned char byte) {
        return byte <= ' ' || byte > '~' || std::string_view("@?#,\\").find(byte) != std::string_view::npos;
    };
    std::size_t colon = text.find("://");
    if (colon == std::string_view::npos || std::any_of(text.begin(), text.end(), is_odd))
        return std::nullopt;
    Url url{std::string(text.substr(0, colon))};
    std::string_view rest = text.substr(colon + 3), authority = rest.substr(0, rest.find('/'));
    url.path = rest.substr(std::min(authority.size() + 1, rest.size()));
    while (url.path.ends_with('/'))
        url.path.pop_back();
    if (std::size_t last = authority.rfind(':'); last != std::string_view::npos && !authority.ends_with(']')) {
        url.port = authority.substr(last + 1);
        authority = authority.substr(0, last);
    }
    url.host =
        authority.starts_with('[') && authority.ends_with(']') ? authority.substr(1, authority.size() - 2) : authority;
    bool is_sound =
        !url.host.empty() && url.port.size() <= 5 && url.port.find_first_not_of("0123456789") == std::string::npos;
    return is_sound ? std::optional(url) : std::nullopt;
}

Url Url::of(const char *text) {
    std::optional<Url> url = text ? parse(text) : std::nullopt;
    return url ? *url : throw std::runtime_error("the server has no sound url");
}

std::string percent_encoded(std::string_view text, std::string_view kept) {
    std::string out;
    out.reserve(text.size());
    for (char byte : text)
        if ((byte >= '0' && byte <= '9') || (byte >= 'a' && byte <= 'z') || kept.find(byte) != std::string_view::npos)
            out += byte;
        else
            append_hex(out += '%', byte);
    return out;
}

std::string hash_of(std::string_view text) {
    XXH64_canonical_t hash;
    XXH64_canonicalFromHash(&hash, XXH3_64bits(text.data(), text.size()));
    std::string out;
    for (unsigned char byte : hash.digest)
        append_hex(out, byte);
    return out;
}

std::string shortened(std::string text, std::size_t max_size) {
    if (text.size() <= max_size)
        return text;
    std::string hash = hash_of(text);
    return text.substr(0, max_size - hash.size()) + hash;
}

void append_json_string(std::string &out, std::string_view text) {
    out += '"';
    auto is_special = [](unsigned char byte) { return byte < ' ' || byte == '"' || byte == '\\'; };
    std::size_t plain = std::find_if(text.begin(), text.end(), is_special) - text.begin();
    out += text.substr(0, plain);
    for (char byte : text.substr(plain))
        if (static_cast<unsigned char>(byte) < ' ')
            append_hex(out += "\\u00", byte);
        else
            (byte == '"' || byte == '\\' ? out += '\\' : out) += byte;
    out += '"';
}

} // namespace trickle::destination
