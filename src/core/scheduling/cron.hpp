#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace trickle::core {

/// A time zone, as its offsets around a moment. Times are Unix seconds, offsets seconds east of UTC.
struct Zone {
    struct Offsets {
        std::int64_t current = 0;
        std::int64_t changes_at = INT64_MAX;
        std::int64_t next = 0;
    };
    /// Null for UTC.
    Offsets (*lookup)(const void *rules, std::int64_t time) noexcept = nullptr;
    const void *rules = nullptr;
};

/// A cron line: five fields, six with leading seconds, or a name such as `@daily`.
class Cron {
  public:
    /// Empty if the line is malformed or names no real date.
    static std::optional<Cron> parse(std::string_view lower_case_line) noexcept;

    /// The first match later than `time`. One that a change of clocks skips fires at that change.
    std::int64_t next_after(std::int64_t time, const Zone &zone) const noexcept;
    bool operator==(const Cron &) const = default;

  private:
    std::optional<std::int64_t> first_local_match(std::int64_t from) const noexcept;
    bool matches_day(std::int64_t days_since_epoch) const noexcept;

    /// Bit n is set if value n matches.
    std::uint64_t seconds_ = 1, minutes_ = 0, hours_ = 0, days_ = 0, months_ = 0, weekdays_ = 0;
    /// If both day fields are restricted, either may match.
    bool either_day_ = false;
};

} // namespace trickle::core
