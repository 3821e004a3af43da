// The module's side of the format in pg/values/packing.hpp.
#pragma once

#include "control/http_module.hpp"

#include <string>

namespace trickle::http {

using Call = control::Call<std::string>;
using Reply = control::Reply<std::string>;

void append_call(std::string &message, Call &call);
/// From the front of the answer.
Reply take_reply(std::string_view &answer);

} // namespace trickle::http
