// The options that several of the destinations have.
#pragma once

#include "trickle_destination.h"

#include <algorithm>
#include <charconv>
#include <string_view>

namespace trickle::destination {

inline constexpr TrickleOption user_option = {"user", TRICKLE_OPTION_OF_USER};
inline constexpr TrickleOption password_option = {"password", TRICKLE_OPTION_OF_USER | TRICKLE_OPTION_SECRET};
inline constexpr TrickleOption token_option = {"token", TRICKLE_OPTION_OF_USER | TRICKLE_OPTION_SECRET};
inline constexpr TrickleOption ca_file_option = {"ca_file", TRICKLE_OPTION_PRIVILEGED};
inline constexpr TrickleOption cert_file_option = {"cert_file", TRICKLE_OPTION_OF_USER | TRICKLE_OPTION_PRIVILEGED};
inline constexpr TrickleOption key_file_option = {"key_file", TRICKLE_OPTION_OF_USER | TRICKLE_OPTION_PRIVILEGED};

/// Zero unless the text is a positive integer of 32 bits.
inline std::int32_t positive_number(std::string_view text) {
    std::int32_t number = 0;
    bool is_whole = std::from_chars(text.begin(), text.end(), number).ptr == text.end();
    return is_whole && number > 0 ? number : 0;
}

/// For an option's check.
inline const char *unless_among(const char *text, std::initializer_list<std::string_view> words, const char *hint) {
    return std::ranges::count(words, std::string_view(text)) > 0 ? nullptr : hint;
}

} // namespace trickle::destination
