#include "core/scheduling/cost.hpp"

#include "support.hpp"

namespace trickle::core {
namespace {

TEST(RefreshCosts, FullWinsPastTheMeasuredBreakEven) {
    RefreshCosts costs;
    costs.record_full(1'000'000, 1000);
    costs.record_differential(10'000, 100);
    EXPECT_FALSE(costs.full_is_cheaper(99'000, 1'000'000));
    EXPECT_TRUE(costs.full_is_cheaper(101'000, 1'000'000));
}

TEST(RefreshCosts, FullNeverWinsUntilBothPathsAreMeasured) {
    EXPECT_FALSE((RefreshCosts{1, 0}.full_is_cheaper(1'000'000, 1000)));
    EXPECT_FALSE((RefreshCosts{0, 1}.full_is_cheaper(1'000'000, 1000)));
}

TEST(RefreshCosts, FullNeverWinsOnFewChangesOrASmallShare) {
    RefreshCosts after_a_stall{1000, 0.001};
    EXPECT_FALSE(after_a_stall.full_is_cheaper(RefreshCosts::min_rows - 1, 10));
    EXPECT_FALSE(after_a_stall.full_is_cheaper(10'000, 1'000'000));
}

TEST(RefreshCosts, AFewChangesThatTwiceTookLongerThanFullAreTakenInFullForAWhile) {
    RefreshCosts costs{0, 0.1};
    const RefreshCosts::Change slow{3, 0b10, 1000}, other{3, 0b01, 1000};
    costs.record_excess(slow, 1100, 5);
    EXPECT_FALSE(costs.avoids_excess(slow));
    costs.record_excess(other, 1, 5);
    costs.record_excess(slow, 1100, 5);
    EXPECT_FALSE(costs.avoids_excess(other));
    int avoided = 0;
    while (costs.avoids_excess(slow))
        avoided++;
    EXPECT_EQ(avoided, 40);
    costs.record_excess(slow, 1, 5);
    costs.record_excess(slow, 1100, 5);
    EXPECT_FALSE(costs.avoids_excess(slow));
}

TEST(RefreshCosts, TimeSpentOnWritingManyRowsIsNoExcess) {
    RefreshCosts costs{0, 0.1};
    const RefreshCosts::Change change{1, 1, 1000};
    costs.record_excess(change, 1100, 900);
    costs.record_excess(change, 1100, 900);
    EXPECT_FALSE(costs.avoids_excess(change));
}

TEST(RefreshCosts, SmallRefreshesAreNotMeasuredAndOldOnesFade) {
    RefreshCosts costs{1, 1};
    costs.record_differential(10, 5000);
    costs.record_full(10, 5000);
    EXPECT_EQ(costs.differential_ms_per_change + costs.full_ms_per_source_row, 2);
    for (int i = 0; i < 20; i++)
        costs.record_differential(1000, 10);
    EXPECT_NEAR(costs.differential_ms_per_change, 0.01, 0.001);
}

} // namespace
} // namespace trickle::core
