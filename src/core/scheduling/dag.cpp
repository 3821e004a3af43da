#include "core/scheduling/dag.hpp"

#include <algorithm>

namespace trickle::core {

std::span<const std::size_t> dependency_order(std::size_t count, std::span<const Edge> edges, Memory &memory) {
    auto by_upstream = [](const Edge &a, const Edge &b) { return a.upstream < b.upstream; };
    Vector<Edge> sorted(edges.begin(), edges.end(), &memory);
    std::sort(sorted.begin(), sorted.end(), by_upstream);
    Vector<std::size_t> unplaced_inputs(count, 0, &memory);
    for (const Edge &edge : edges)
        unplaced_inputs[edge.downstream]++;

    auto order = allocate<std::size_t>(memory, count);
    std::size_t placed = 0;
    for (std::size_t node = 0; node < count; node++)
        if (unplaced_inputs[node] == 0)
            order[placed++] = node;
    for (std::size_t next = 0; next < placed; next++) {
        auto [edge, end] = std::equal_range(sorted.begin(), sorted.end(), Edge{order[next], 0}, by_upstream);
        for (; edge != end; ++edge)
            if (--unplaced_inputs[edge->downstream] == 0)
                order[placed++] = edge->downstream;
    }
    return order.first(placed);
}

} // namespace trickle::core
