#include "core/scheduling/dag.hpp"

#include "support.hpp"

#include <algorithm>
#include <numeric>
#include <random>

namespace trickle::core {
namespace {

std::vector<std::size_t> order_of(std::size_t count, const std::vector<Edge> &edges) {
    Arena memory;
    std::span<const std::size_t> order = dependency_order(count, edges, memory);
    return {order.begin(), order.end()};
}

TEST(DependencyOrder, PutsEachNodeAfterItsUpstreamNodes) {
    std::mt19937 dice(1);
    for (std::size_t count = 0; count < 40; count++) {
        std::vector<std::size_t> nodes(count);
        std::iota(nodes.begin(), nodes.end(), 0);
        std::ranges::shuffle(nodes, dice);
        std::vector<Edge> edges;
        for (std::size_t later = 1; later < count; later++)
            for (std::size_t inputs = dice() % 4; inputs > 0; inputs--)
                edges.push_back({nodes[dice() % later], nodes[later]});

        std::vector<std::size_t> order = order_of(count, edges);
        ASSERT_TRUE(std::ranges::is_permutation(order, nodes));
        for (Edge edge : edges)
            ASSERT_TRUE(std::ranges::find(order, edge.upstream) < std::ranges::find(order, edge.downstream));
    }
}

TEST(DependencyOrder, LeavesOutWhatIsOnOrBehindACycle) {
    EXPECT_THAT(order_of(6, {{0, 1}, {1, 2}, {2, 1}, {2, 3}, {4, 4}}), testing::ElementsAre(0, 5));
}

} // namespace
} // namespace trickle::core
