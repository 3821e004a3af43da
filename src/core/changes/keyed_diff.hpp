// The edits that turn one ordered list of keyed rows into another.
#pragma once

#include "core/memory.hpp"

namespace trickle::core {

struct KeyedRow {
    std::string_view key;
    std::string_view data;
};

struct Edit {
    enum class Kind { Remove, Reorder, Add, Update };

    Kind kind;
    /// In the list as the edits so far have left it: where the row is, or for Reorder and Add, where it then is.
    int index;
    /// Of the new list; for Remove, of the old.
    int row;
};

/// The index of a row whose key an earlier one has; negative if there is none.
int find_duplicate_key(std::span<const KeyedRow> rows);

/// Each list's keys are distinct. The edits come in the order of their kinds, and move as few rows as possible.
std::span<Edit> keyed_diff(std::span<const KeyedRow> before, std::span<const KeyedRow> after, Memory &memory);

} // namespace trickle::core
