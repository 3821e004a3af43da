// URLs, and putting users' text where it could otherwise mean something.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace trickle::destination {

/// scheme://host[:port][/path]. It has no user or password, since anyone can read a server's options.
struct Url {
    std::string scheme;
    /// An IPv6 address is without its brackets.
    std::string host;
    /// Empty if there is none.
    std::string port;
    /// Without a slash at either end.
    std::string path;

    static std::optional<Url> parse(std::string_view text);
    /// Throws unless it is one.
    static Url of(const char *text);
};

/// Writes each byte that is not a digit, a small letter or among `kept` as %xx.
std::string percent_encoded(std::string_view text, std::string_view kept);
inline constexpr std::string_view capitals = "ABCDEFGHIJKLMNOPQRSTUVWXYZ";

/// A text that is longer keeps its beginning, and ends in a hash of the whole.
std::string shortened(std::string text, std::size_t max_size);
/// Sixteen hexadecimal digits. Names at destinations have it, so it may never change.
std::string hash_of(std::string_view text);

/// With its quotes.
void append_json_string(std::string &out, std::string_view text);

} // namespace trickle::destination
