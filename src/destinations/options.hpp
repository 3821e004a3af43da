// The options that several of the destinations have.
#pragma once

#include "trickle_destination.h"

namespace trickle::destination {

inline constexpr TrickleOption user_option = {"user", TRICKLE_OPTION_OF_USER};
inline constexpr TrickleOption password_option = {"password", TRICKLE_OPTION_OF_USER | TRICKLE_OPTION_SECRET};
inline constexpr TrickleOption token_option = {"token", TRICKLE_OPTION_OF_USER | TRICKLE_OPTION_SECRET};
inline constexpr TrickleOption ca_file_option = {"ca_file", TRICKLE_OPTION_PRIVILEGED};
inline constexpr TrickleOption cert_file_option = {"cert_file", TRICKLE_OPTION_OF_USER | TRICKLE_OPTION_PRIVILEGED};
inline constexpr TrickleOption key_file_option = {"key_file", TRICKLE_OPTION_OF_USER | TRICKLE_OPTION_PRIVILEGED};

} // namespace trickle::destination
