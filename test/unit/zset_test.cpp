#include "core/changes/zset.hpp"

#include "core/hash.hpp"
#include "support.hpp"

#include <map>
#include <random>

namespace trickle::core {
namespace {

using Weighted = std::vector<std::pair<std::string, std::int64_t>>;

Weighted consolidate(const Weighted &rows, std::uint32_t hash_mask = ~0U) {
    Arena memory;
    ZSet set(memory);
    for (const auto &[row, weight] : rows)
        set.add(std::string(row), hash_bytes(row) & hash_mask, weight);
    set.finish();
    Weighted kept;
    for (const ZSet::Entry &entry : set.entries()) {
        EXPECT_EQ(reinterpret_cast<std::uintptr_t>(entry.row) % 8, 0U);
        kept.emplace_back(std::string_view(entry.row, entry.size), entry.weight);
    }
    return kept;
}

TEST(ZSet, SumsWeightsInOrderOfFirstArrival) {
    EXPECT_EQ(consolidate({{"b", 1}, {"gone", 2}, {"a", -1}, {"b", -1}, {"gone", -2}, {"b", 5}}),
              (Weighted{{"b", 5}, {"a", -1}}));
}

TEST(ZSet, KeepsEmptyAndHugeRows) {
    Weighted rows = {{"", 1}, {std::string(200'001, 'x'), INT64_MAX}, {"after", -1}};
    EXPECT_TRUE(consolidate(rows) == rows);
}

TEST(ZSet, AgreesWithAMapAsItGrowsEvenIfHashesCollide) {
    std::mt19937 dice(1);
    Weighted rows;
    std::map<std::string, std::int64_t> sums;
    for (int i = 0; i < 5000; i++) {
        const auto &[row, weight] = rows.emplace_back(std::to_string(dice() % 1500), dice() % 2 ? 1 : -1);
        sums[row] += weight;
    }
    std::erase_if(sums, [](const auto &sum) { return sum.second == 0; });
    for (std::uint32_t mask : {~0U, 0xf0U}) {
        Weighted kept = consolidate(rows, mask);
        std::ranges::sort(kept);
        EXPECT_TRUE(kept == Weighted(sums.begin(), sums.end())) << mask;
    }
}

} // namespace
} // namespace trickle::core
