// The checkpoint that a destination keeps for a sync.
#pragma once

#include "pg/values/values.hpp"
#include "trickle_destination.h"

namespace trickle::sync {

struct Bookmark {
    using Text = std::array<char, TRICKLE_CHECKPOINT_SIZE>;
    /// The text begins with it. A text of a later format is not read, and its sync is suspended.
    static constexpr int format_version = 1;
    /// The position until the snapshot has been written whole.
    static constexpr int64 unseeded = -1;

    /// A hash of the database's identity.
    uint64 instance = 0;
    int64 generation = 0;
    int64 token = 0;
    /// The epoch of the snapshot that the rows began with.
    int64 seed = 0;
    int64 position = unseeded;
    /// A hash of the transaction at that position, which tells it from that of another history.
    uint64 mark = 0;
    int64 version = 0;

    /// Empty unless it is one that text() gave.
    static std::optional<Bookmark> parse(const char *text);
    Text text() const;
};

} // namespace trickle::sync
