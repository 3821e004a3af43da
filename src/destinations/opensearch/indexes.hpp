// A target's indexes and aliases. Each generation has an index, target-trickle-number, and the live one has the
// target's name as an alias. A writer knows the index only by an alias with its fencing token, which the next writer
// removes.
#pragma once

#include "destinations/opensearch/http.hpp"

#include <functional>

namespace trickle::destination::opensearch {

/// As a part of a URL's path.
std::string in_path(std::string_view name);

class Indexes {
  public:
    Indexes(const Host &host, Http &http);

    std::string writer_alias(std::uint32_t target, std::int64_t token) const;
    /// Of this generation, or of the one that it has kept the target from.
    const std::string &index_of(std::uint32_t target) const { return indexes_[target]; }

    /// Whether the index is still the one that was given out with this token, or since.
    bool is_intact(const std::string &index, std::int64_t token);
    /// Whether the target's name stands for this generation's index, and whether for another.
    struct Showing {
        bool own = false;
        bool other = false;
    };
    Showing showing(std::uint32_t target);
    /// The indexes that the target's name stands for, and its other generations.
    std::vector<std::string> in_place_of(std::uint32_t target);
    /// Creates those that are missing, shuts out other writers, and removes the generations that this one replaces.
    /// Throws Fenced if it would take a name from an index for which `may_go(index)` is false.
    void take(std::int64_t token, bool is_live, bool with_left_out,
              const std::function<bool(const std::string &)> &may_go);

  private:
    Response find_family(std::uint32_t target);
    void create(std::uint32_t target);

    const Host &host_;
    Http &http_;
    std::vector<std::string> names_, indexes_;
};

} // namespace trickle::destination::opensearch
