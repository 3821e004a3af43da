#pragma once

#include <cstdint>
#include <string_view>

namespace trickle::core {

/// XXH3. Batches and indexes store these values, so the function may never change.
std::uint64_t hash_bytes(std::string_view bytes, std::uint64_t seed = 0) noexcept;

template <class T>
std::string_view bytes_of(const T &value) noexcept {
    return {reinterpret_cast<const char *>(&value), sizeof value};
}

/// An order-sensitive hash of a sequence of values.
class Digest {
  public:
    void add(std::string_view bytes) noexcept { value_ = hash_bytes(bytes, value_); }
    void add(std::uint64_t number) noexcept { add(bytes_of(number)); }
    std::uint64_t value() const noexcept { return value_; }

  private:
    std::uint64_t value_ = 0;
};

} // namespace trickle::core
