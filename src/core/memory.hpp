#pragma once

// Boost's own exception classes would be exported from the library.
#define BOOST_CONTAINER_USE_STD_EXCEPTIONS
#include <boost/container/pmr/memory_resource.hpp>
#include <boost/container/vector.hpp>

#include <memory>
#include <span>
#include <string_view>

namespace trickle::core {

/// What the core keeps or returns is in an arena that its caller passes in and later frees whole.
using Memory = boost::container::pmr::memory_resource;

/// Boost's polymorphic_allocator falls back on a default resource, which would need its compiled library.
template <class T>
struct Allocator {
    using value_type = T;

    Allocator(Memory *arena) noexcept : memory(arena) {}
    template <class Other>
    Allocator(const Allocator<Other> &other) noexcept : memory(other.memory) {}

    T *allocate(std::size_t count) { return static_cast<T *>(memory->allocate(count * sizeof(T), alignof(T))); }
    void deallocate(T *values, std::size_t count) noexcept {
        memory->deallocate(values, count * sizeof(T), alignof(T));
    }
    bool operator==(const Allocator &) const = default;

    Memory *memory;
};

template <class T>
using Vector = boost::container::vector<T, Allocator<T>>;

/// Uninitialised room for `count` values, which lasts as long as the arena.
template <class T>
std::span<T> allocate(Memory &memory, std::size_t count) {
    return {Allocator<T>(&memory).allocate(count), count};
}

/// A copy that lasts as long as the arena.
template <class Range>
auto keep(const Range &items, Memory &memory) {
    auto room = allocate<typename Range::value_type>(memory, items.size());
    std::uninitialized_copy(items.begin(), items.end(), room.begin());
    return room;
}

inline std::string_view keep_text(std::string_view text, Memory &memory) {
    return {keep(text, memory).data(), text.size()};
}

} // namespace trickle::core
