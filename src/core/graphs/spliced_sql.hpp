// SQL that is put together from a user's text and our own, and remembers which is which for the sake of errors.
#pragma once

#include "core/memory.hpp"

#include <string>
#include <vector>

namespace trickle::core {

/// From `at` on, the SQL is `size` bytes of the user's text at `source`, and then words of ours that stand for what
/// follows those.
struct Origin {
    std::size_t at;
    std::size_t source;
    std::size_t size;
};

struct SplicedSql {
    std::string_view text;
    std::span<const Origin> origins;

    /// The place in the user's text for one in this.
    std::size_t source_of(std::size_t offset) const noexcept;
};

class Splicer {
  public:
    static constexpr std::size_t max_size = std::size_t{4} * 1024 * 1024;

    explicit Splicer(std::string_view source) : source_(source) {}

    /// From `begin` up to `end`. If those are equal, it only says what the next words stand for.
    Splicer &copy(std::size_t begin, std::size_t end);
    Splicer &operator<<(std::string_view words);
    Splicer &operator<<(const Splicer &other);

    bool empty() const { return text_.empty(); }
    SplicedSql finish(Memory &memory) const { return {keep_text(text_, memory), keep(origins_, memory)}; }

  private:
    std::string_view source_;
    std::string text_;
    std::vector<Origin> origins_;
};

} // namespace trickle::core
