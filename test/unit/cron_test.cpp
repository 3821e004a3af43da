#include "core/scheduling/cron.hpp"

#include "support.hpp"

#include <ctime>

namespace trickle::core {
namespace {

constexpr const char *format = "%Y-%m-%d %H:%M:%S";
constexpr std::int64_t hour = 3600;

std::int64_t utc(const char *text) {
    std::tm fields = {};
    strptime(text, format, &fields);
    return timegm(&fields);
}

/// Both times are in UTC.
std::string next(std::string_view line, const char *after, const Zone &zone = {}) {
    std::optional<Cron> cron = Cron::parse(line);
    if (!cron)
        return "malformed";
    std::time_t time = cron->next_after(utc(after), zone);
    char text[32];
    return {text, std::strftime(text, sizeof text, format, std::gmtime(&time))};
}

Zone::Offsets new_york_in_2025(const void *, std::int64_t time) noexcept {
    std::int64_t spring = utc("2025-03-09 07:00:00"), autumn = utc("2025-11-02 06:00:00");
    if (time < spring)
        return {-5 * hour, spring, -4 * hour};
    return time < autumn ? Zone::Offsets{-4 * hour, autumn, -5 * hour} : Zone::Offsets{-5 * hour};
}
constexpr Zone new_york{new_york_in_2025};

TEST(Cron, FindsTheFirstLaterMatch) {
    const char *wednesday = "2025-01-15 10:20:00";
    const std::pair<const char *, const char *> matches[] = {
        {"* * * * *", "2025-01-15 10:21:00"},         {"*/15 * * * * *", "2025-01-15 10:20:15"},
        {"20 10 * * *", "2025-01-16 10:20:00"},       {"5,10-50/20 * * * *", "2025-01-15 10:30:00"},
        {"7/20 * * * *", "2025-01-15 10:27:00"},      {"0  0\t* * 7", "2025-01-19 00:00:00"},
        {"0 9 * mar mon-fri", "2025-03-03 09:00:00"}, {"0 0 31 2-4 *", "2025-03-31 00:00:00"},
        {"0 0 29 feb *", "2028-02-29 00:00:00"},      {"@hourly", "2025-01-15 11:00:00"},
        {"@weekly", "2025-01-19 00:00:00"},           {"@yearly", "2026-01-01 00:00:00"}};
    for (auto [line, match] : matches)
        EXPECT_EQ(next(line, wednesday), match) << line;
}

TEST(Cron, EitherDayFieldMayMatchUnlessOneStartsWithAStar) {
    EXPECT_EQ(next("0 0 20 * fri", "2025-01-15 00:00:00"), "2025-01-17 00:00:00");
    EXPECT_EQ(next("0 0 20 * fri", "2025-01-17 00:00:00"), "2025-01-20 00:00:00");
    EXPECT_EQ(next("0 0 */2 * thu", "2025-01-15 00:00:00"), "2025-01-23 00:00:00");
}

TEST(Cron, RefusesMalformedLinesAndDatesThatNeverCome) {
    for (const char *line : {"", "* * * *", "* * * * * * *", "60 * * * *", "* 24 * * *", "* * 0 * *", "* * * 13 *",
                             "* * * * 8", "*/0 * * * *", "*/ * * * *", "5-1 * * * *", "1- * * * *", "1, * * * *",
                             ",1 * * * *", "1-2-3 * * * *", "* * * mon *", "0 0 30 2 *", "@reboot"})
        EXPECT_FALSE(Cron::parse(line)) << line;
}

TEST(Cron, KeepsLocalTimeAcrossAChangeOfClocks) {
    EXPECT_EQ(next("0 9 * * *", "2025-03-07 14:00:00", new_york), "2025-03-08 14:00:00");
    EXPECT_EQ(next("0 9 * * *", "2025-03-08 14:00:00", new_york), "2025-03-09 13:00:00");
    EXPECT_EQ(next("0 9 * * *", "2025-11-01 13:00:00", new_york), "2025-11-02 14:00:00");
    EXPECT_EQ(next("0 0 1 12 *", "2025-01-01 00:00:00", new_york), "2025-12-01 05:00:00");
}

TEST(Cron, SkippedTimeFiresOnceAtTheChange) {
    EXPECT_EQ(next("30 2 * * *", "2025-03-08 07:30:00", new_york), "2025-03-09 07:00:00");
    EXPECT_EQ(next("30 2 * * *", "2025-03-09 07:00:00", new_york), "2025-03-10 06:30:00");
}

TEST(Cron, RepeatedHourLeavesNoGap) {
    EXPECT_EQ(next("*/20 * * * *", "2025-11-02 05:40:00", new_york), "2025-11-02 06:00:00");
    EXPECT_EQ(next("*/20 * * * *", "2025-11-02 06:00:00", new_york), "2025-11-02 06:20:00");
}

} // namespace
} // namespace trickle::core
