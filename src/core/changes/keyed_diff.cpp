#include "core/changes/keyed_diff.hpp"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace trickle::core {

namespace {

/// Marks, by value, the members of a longest increasing subsequence of distinct values below `limit`.
std::vector<bool> longest_run(const std::vector<int> &values, std::size_t limit) {
    std::vector<int> tails, previous(limit, -1);
    for (int value : values) {
        auto place = std::ranges::lower_bound(tails, value);
        previous[value] = place == tails.begin() ? -1 : place[-1];
        place == tails.end() ? tails.push_back(value) : void(*place = value);
    }
    std::vector<bool> is_member(limit);
    for (int value = tails.empty() ? -1 : tails.back(); value >= 0; value = previous[value])
        is_member[value] = true;
    return is_member;
}

} // namespace

int find_duplicate_key(std::span<const KeyedRow> rows) {
    std::unordered_set<std::string_view> seen(rows.size());
    auto found = std::ranges::find_if(rows, [&](const KeyedRow &row) { return !seen.insert(row.key).second; });
    return found == rows.end() ? -1 : static_cast<int>(found - rows.begin());
}

std::span<Edit> keyed_diff(std::span<const KeyedRow> before, std::span<const KeyedRow> after, Memory &memory) {
    std::unordered_map<std::string_view, int> new_index(after.size());
    for (int i = 0; i < std::ssize(after); i++)
        new_index.emplace(after[i].key, i);

    std::vector<Edit> edits;
    // The rows that stay, by their new index, in the order that the edits so far leave them in.
    std::vector<int> list, old_index(after.size(), -1);
    for (int i = 0; i < std::ssize(before); i++)
        if (auto found = new_index.find(before[i].key); found == new_index.end()) {
            edits.push_back({Edit::Kind::Remove, static_cast<int>(list.size()), i});
        } else {
            list.push_back(found->second);
            old_index[found->second] = i;
        }

    std::vector<bool> is_in_place = longest_run(list, after.size());
    for (int row = 0, predecessor = -1; row < std::ssize(after); row++) {
        if (old_index[row] < 0)
            continue;
        if (!is_in_place[row]) {
            list.erase(std::ranges::find(list, row));
            auto place = list.insert(predecessor < 0 ? list.begin() : std::ranges::find(list, predecessor) + 1, row);
            edits.push_back({Edit::Kind::Reorder, static_cast<int>(place - list.begin()), row});
        }
        predecessor = row;
    }
    for (int row = 0; row < std::ssize(after); row++)
        if (old_index[row] < 0)
            edits.push_back({Edit::Kind::Add, row, row});
    for (int row = 0; row < std::ssize(after); row++)
        if (old_index[row] >= 0 && before[old_index[row]].data != after[row].data)
            edits.push_back({Edit::Kind::Update, row, row});
    return keep(edits, memory);
}

} // namespace trickle::core
