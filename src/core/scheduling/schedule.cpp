#include "core/scheduling/schedule.hpp"

#include "core/error.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>
#include <string>

namespace trickle::core {

namespace {

constexpr std::size_t max_schedule_length = 1024;
constexpr Microseconds day = 86400 * second;
constexpr Microseconds max_lag = 3650 * day;
constexpr std::string_view blanks = " \t\r\n";

std::string_view trim(std::string_view text) {
    text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
    return text.substr(0, text.find_last_not_of(blanks) + 1);
}

std::optional<Microseconds> unit_length(std::string_view unit) {
    struct Unit {
        std::string_view symbol, abbreviation, name;
        Microseconds length;
    };
    constexpr Unit units[] = {
        {"ms", "msec", "millisecond", millisecond}, {"s", "sec", "second", second}, {"m", "min", "minute", 60 * second},
        {"h", "hr", "hour", 3600 * second},         {"d", "day", "day", day},       {"w", "wk", "week", 7 * day}};
    std::string_view singular = unit.ends_with('s') ? unit.substr(0, unit.size() - 1) : unit;
    for (const Unit &known : units)
        if (unit == known.symbol || singular == known.abbreviation || singular == known.name)
            return known.length;
    return std::nullopt;
}

/// One or more numbers, each with its unit: `1.5s`, `1 hour 30 min`.
std::optional<Microseconds> parse_lag(std::string_view text) {
    double total = 0;
    do {
        double count = 0;
        auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count, std::chars_format::fixed);
        if (error != std::errc() || !std::isfinite(count) || std::signbit(count))
            return std::nullopt;
        text = trim(text.substr(end - text.data()));
        std::string_view unit = text.substr(0, text.find_first_not_of("abcdefghijklmnopqrstuvwxyz"));
        std::optional<Microseconds> length = unit_length(unit);
        if (!length)
            return std::nullopt;
        total += count * static_cast<double>(*length);
        text = trim(text.substr(unit.size()));
    } while (!text.empty());
    if (total > static_cast<double>(max_lag))
        return std::nullopt;
    return std::llround(total);
}

} // namespace

Schedule parse_schedule(std::string_view text) {
    constexpr const char *hint = "Use a target lag of up to ten years such as '250ms' or '5 min', a cron line such as "
                                 "'*/5 * * * *', 'downstream' or 'manual'.";
    if (text.size() > max_schedule_length)
        throw Error("22023", "schedule is longer than " + std::to_string(max_schedule_length) + " bytes", hint);

    std::string lower(trim(text));
    for (char &letter : lower)
        if (letter >= 'A' && letter <= 'Z')
            letter += 'a' - 'A';
    if (lower == "manual")
        return {.kind = Schedule::Kind::Manual};
    if (lower == "downstream")
        return {.kind = Schedule::Kind::Downstream};
    if (std::optional<Microseconds> lag = parse_lag(lower))
        return {.kind = Schedule::Kind::Lag, .lag = *lag};
    if (std::optional<Cron> cron = Cron::parse(lower))
        return {.kind = Schedule::Kind::Cron, .cron = *cron};
    throw Error("22023", "invalid schedule \"" + std::string(text) + "\"", hint);
}

} // namespace trickle::core
