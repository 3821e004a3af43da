#pragma once

#include "core/scheduling/cron.hpp"

#include <cstdint>
#include <string_view>

namespace trickle::core {

/// A length of time, or a moment counted from the Unix epoch.
using Microseconds = std::int64_t;
inline constexpr Microseconds millisecond = 1000;
inline constexpr Microseconds second = 1000 * millisecond;

struct Schedule {
    enum class Kind { Manual, Downstream, Lag, Cron };

    Kind kind = Kind::Manual;
    Microseconds lag = 0;
    core::Cron cron = {};

    /// Whether time alone makes the table due.
    bool is_timed() const noexcept { return kind == Kind::Lag || kind == Kind::Cron; }
    bool operator==(const Schedule &) const = default;
};

/// Throws unless `text` is a target lag, a cron line, `downstream` or `manual`, in any letter case.
Schedule parse_schedule(std::string_view text);

} // namespace trickle::core
