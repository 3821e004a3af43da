#pragma once

#include "core/memory.hpp"

#include <cstdint>
#include <span>
#include <string_view>

namespace trickle::core {

/// Byte strings with signed weights. Equal strings share an entry, and entries keep the order of first arrival.
class ZSet {
  public:
    struct Entry {
        /// Aligned to 8 bytes.
        char *row;
        std::int64_t weight;
        std::uint32_t size;
        std::uint32_t hash;
    };

    explicit ZSet(Memory &memory);

    void add(std::string_view row, std::uint32_t hash, std::int64_t weight);
    /// Drops the entries whose weights cancelled. Nothing may be added afterwards.
    void finish() noexcept;

    std::span<const Entry> entries() const noexcept { return {entries_.data(), entries_.size()}; }

  private:
    void grow_slots();
    char *keep(std::string_view row);

    Memory &memory_;
    Vector<Entry> entries_;
    /// Open addressing: one more than an index into `entries_`, or zero if free.
    Vector<std::uint32_t> slots_;
    std::span<char> free_room_;
    std::size_t block_size_ = 512;
};

} // namespace trickle::core
