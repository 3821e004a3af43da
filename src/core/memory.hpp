#pragma once

#include <boost/container/pmr/memory_resource.hpp>
#include <boost/container/pmr/polymorphic_allocator.hpp>
#include <boost/container/vector.hpp>

#include <span>

namespace trickle::core {

/// The core allocates only from an arena that its caller passes in and later frees whole.
using Memory = boost::container::pmr::memory_resource;

template <class T>
using Vector = boost::container::vector<T, boost::container::pmr::polymorphic_allocator<T>>;

/// Uninitialised room for `count` values, which lasts as long as the arena.
template <class T>
std::span<T> allocate(Memory &memory, std::size_t count) {
    return {static_cast<T *>(memory.allocate(count * sizeof(T), alignof(T))), count};
}

} // namespace trickle::core
