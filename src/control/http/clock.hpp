#pragma once

#include <chrono>

namespace trickle::http {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

} // namespace trickle::http
