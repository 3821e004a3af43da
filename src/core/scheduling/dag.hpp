#pragma once

#include "core/memory.hpp"

#include <cstddef>
#include <span>

namespace trickle::core {

struct Edge {
    std::size_t upstream;
    std::size_t downstream;
};

/// The nodes below `count`, each after all its upstream nodes. Nodes on or behind a cycle are left out.
std::span<const std::size_t> dependency_order(std::size_t count, std::span<const Edge> edges, Memory &memory);

} // namespace trickle::core
