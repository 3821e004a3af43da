#include "core/scheduling/cron.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <utility>

namespace trickle::core {

namespace {

constexpr std::int64_t day_seconds = 86400;
/// The rarest date, 29 February on a given weekday, returns within 40 years.
constexpr std::int64_t days_searched = std::int64_t{41} * 366;

struct Field {
    int low;
    int high;
    /// Three letters for each value from `low` up.
    std::string_view names = {};
};

/// Removes and returns the text before the first of `separators`.
std::string_view take_until(std::string_view &text, std::string_view separators) {
    std::size_t end = std::min(text.find_first_of(separators), text.size());
    std::string_view taken = text.substr(0, end);
    text.remove_prefix(std::min(end + 1, text.size()));
    return taken;
}

std::optional<int> parse_value(std::string_view text, const Field &field) {
    for (std::size_t at = 0; at < field.names.size(); at += 3)
        if (text == field.names.substr(at, 3))
            return field.low + static_cast<int>(at / 3);
    int value = 0;
    auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size() || value < field.low || value > field.high)
        return std::nullopt;
    return value;
}

/// The values of `*`, `a` or `a-b`, each with an optional `/step`; zero if malformed.
std::uint64_t parse_range(std::string_view text, const Field &field) {
    bool stepped = text.find('/') != std::string_view::npos;
    std::string_view range = take_until(text, "/");
    std::optional<int> step = stepped ? parse_value(text, {1, field.high + 1}) : 1;
    std::optional<int> first = field.low, last = field.high;
    if (range != "*") {
        bool bounded = range.find('-') != std::string_view::npos;
        first = parse_value(take_until(range, "-"), field);
        if (bounded)
            last = parse_value(range, field);
        else if (!stepped)
            last = first;
    }
    std::uint64_t bits = 0;
    if (first && last && step)
        for (int value = *first; value <= *last; value += *step)
            bits |= std::uint64_t{1} << value;
    return bits;
}

std::uint64_t parse_field(std::string_view text, const Field &field) {
    if (text.ends_with(','))
        return 0;
    std::uint64_t bits = 0;
    while (!text.empty()) {
        std::uint64_t range = parse_range(take_until(text, ","), field);
        if (range == 0)
            return 0;
        bits |= range;
    }
    return bits;
}

std::string_view expand_name(std::string_view line) {
    constexpr std::pair<std::string_view, std::string_view> names[] = {
        {"@hourly", "0 * * * *"},  {"@daily", "0 0 * * *"},  {"@midnight", "0 0 * * *"}, {"@weekly", "0 0 * * 0"},
        {"@monthly", "0 0 1 * *"}, {"@yearly", "0 0 1 1 *"}, {"@annually", "0 0 1 1 *"}};
    for (auto [name, fields] : names)
        if (line == name)
            return fields;
    return line;
}

bool has(std::uint64_t bits, std::int64_t value) {
    return (bits >> value) & 1U;
}

} // namespace

std::optional<Cron> Cron::parse(std::string_view lower_case_line) noexcept {
    std::string_view line = expand_name(lower_case_line);
    std::array<std::string_view, 7> words;
    std::size_t count = 0;
    while (!line.empty() && count < words.size())
        if (std::string_view word = take_until(line, " \t"); !word.empty())
            words[count++] = word;
    if (count != 5 && count != 6)
        return std::nullopt;

    Cron cron;
    const std::string_view *field = &words[count - 5];
    if (count == 6)
        cron.seconds_ = parse_field(words[0], {0, 59});
    cron.minutes_ = parse_field(field[0], {0, 59});
    cron.hours_ = parse_field(field[1], {0, 23});
    cron.days_ = parse_field(field[2], {1, 31});
    cron.months_ = parse_field(field[3], {1, 12, "janfebmaraprmayjunjulaugsepoctnovdec"});
    cron.weekdays_ = parse_field(field[4], {0, 7, "sunmontuewedthufrisat"});
    cron.weekdays_ |= cron.weekdays_ >> 7; // Sunday is both 0 and 7
    cron.either_day_ = !field[2].starts_with('*') && !field[4].starts_with('*');
    bool sound = cron.seconds_ && cron.minutes_ && cron.hours_ && cron.days_ && cron.months_ && cron.weekdays_;
    if (!sound || !cron.first_local_match(0))
        return std::nullopt;
    return cron;
}

std::int64_t Cron::next_after(std::int64_t time, const Zone &zone) const noexcept {
    for (std::int64_t from = time + 1;;) {
        Zone::Offsets offsets = zone.lookup ? zone.lookup(zone.rules, time) : Zone::Offsets{};
        std::int64_t match = first_local_match(from + offsets.current).value_or(INT64_MAX / 2) - offsets.current;
        if (match < offsets.changes_at)
            return match;
        if (match < offsets.changes_at + (offsets.next - offsets.current))
            return offsets.changes_at;
        time = from = offsets.changes_at;
    }
}

std::optional<std::int64_t> Cron::first_local_match(std::int64_t from) const noexcept {
    for (std::int64_t time = from; time < from + days_searched * day_seconds;) {
        auto skip_rest_of = [&](std::int64_t unit) { time += unit - time % unit; };
        if (!matches_day(time / day_seconds))
            skip_rest_of(day_seconds);
        else if (!has(hours_, time / 3600 % 24))
            skip_rest_of(3600);
        else if (!has(minutes_, time / 60 % 60))
            skip_rest_of(60);
        else if (!has(seconds_, time % 60))
            time++;
        else
            return time;
    }
    return std::nullopt;
}

bool Cron::matches_day(std::int64_t days_since_epoch) const noexcept {
    std::chrono::sys_days day{std::chrono::days{days_since_epoch}};
    std::chrono::year_month_day date{day};
    bool by_date = has(days_, static_cast<unsigned>(date.day()));
    bool by_weekday = has(weekdays_, std::chrono::weekday{day}.c_encoding());
    return has(months_, static_cast<unsigned>(date.month())) &&
           (either_day_ ? by_date || by_weekday : by_date && by_weekday);
}

} // namespace trickle::core
