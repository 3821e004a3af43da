#include "core/scheduling/schedule.hpp"

#include "support.hpp"

namespace trickle::core {
namespace {

TEST(Schedule, TellsItsKindsApartInAnyLetterCase) {
    EXPECT_EQ(parse_schedule(" Manual\n").kind, Schedule::Kind::Manual);
    EXPECT_EQ(parse_schedule("DOWNSTREAM").kind, Schedule::Kind::Downstream);
    EXPECT_EQ(parse_schedule("0S").kind, Schedule::Kind::Lag);
    EXPECT_EQ(parse_schedule("0 9 * JAN Mon").kind, Schedule::Kind::Cron);
    EXPECT_EQ(parse_schedule("@Daily").kind, Schedule::Kind::Cron);
}

TEST(Schedule, ReadsLags) {
    const std::pair<const char *, Microseconds> lags[] = {{"0s", 0},
                                                          {"250ms", 250 * millisecond},
                                                          {"1.5s", 1500 * millisecond},
                                                          {"0.001 ms", 1},
                                                          {"1m", 60 * second},
                                                          {"5 mins", 300 * second},
                                                          {"1 hour 30 min", 5400 * second},
                                                          {"1h1s", 3601 * second},
                                                          {"2 days", 172'800 * second},
                                                          {"1w", 604'800 * second},
                                                          {"3650d", 315'360'000 * second}};
    for (auto [text, lag] : lags)
        EXPECT_EQ(parse_schedule(text).lag, lag) << text;
}

TEST(Schedule, RefusesAnythingElse) {
    for (const char *text : {"", " ", "5", "s", "-1s", "-0s", "1s 2", "1 month", "1e3s", "inf s", "nan s", "3651d",
                             "99999999999999999999999w", "1 ss", "manually", "* * * *"})
        EXPECT_EQ(sqlstate_of([&] { parse_schedule(text); }), "22023") << text;
    EXPECT_EQ(sqlstate_of([] { parse_schedule(std::string(2000, '0') + "s"); }), "22023");
}

} // namespace
} // namespace trickle::core
