#include "core/changes/keyed_diff.hpp"

#include "support.hpp"

#include <algorithm>
#include <random>

namespace trickle::core {
namespace {

using KeyedRows = std::vector<KeyedRow>;

/// Each letter is a row. Its key is the letter in lower case, so a capital is a changed row.
KeyedRows rows_from(std::string_view letters) {
    constexpr std::string_view keys = "abcdefghijklmnopqrstuvwxyz";
    KeyedRows rows;
    for (std::size_t i = 0; i < letters.size(); i++)
        rows.push_back({keys.substr((letters[i] | 0x20) - 'a', 1), letters.substr(i, 1)});
    return rows;
}

/// Applies the edits, and returns their kinds and indexes.
std::string edits_between(std::string_view before, std::string_view after) {
    Arena arena;
    std::string list(before), shown;
    for (auto [kind, index, row] : keyed_diff(rows_from(before), rows_from(after), arena)) {
        char letter = (kind == Edit::Kind::Remove ? before : after)[row];
        auto found = std::ranges::find_if(list, [&](char each) { return (each | 0x20) == (letter | 0x20); });
        EXPECT_EQ(found == list.end(), kind == Edit::Kind::Add);
        EXPECT_TRUE(kind == Edit::Kind::Add || kind == Edit::Kind::Reorder || found - list.begin() == index);
        letter = kind == Edit::Kind::Reorder ? *found : letter;
        if (kind != Edit::Kind::Add)
            list.erase(found);
        if (kind != Edit::Kind::Remove)
            list.insert(index, 1, letter);
        shown += "-~+="[static_cast<int>(kind)] + std::to_string(index);
    }
    EXPECT_EQ(list, after);
    return shown;
}

TEST(KeyedDiff, MovesAsFewRowsAsPossible) {
    EXPECT_EQ(edits_between("abc", "abc"), "");
    EXPECT_EQ(edits_between("abcde", "bcdea"), "~4");
    EXPECT_EQ(edits_between("abcde", "Eabcd"), "~0=0");
    EXPECT_EQ(edits_between("abcd", "xacy"), "-1-2+0+3");
    EXPECT_EQ(edits_between("", "ab"), "+0+1");
}

TEST(KeyedDiff, RebuildsAnyList) {
    std::mt19937 dice(8);
    auto random_list = [&] {
        std::string letters = "abcdefghijkl";
        std::ranges::shuffle(letters, dice);
        for (char &letter : letters)
            letter = static_cast<char>(letter - (dice() % 4 == 0 ? 0x20 : 0));
        return letters.substr(0, dice() % 13);
    };
    for (int i = 0; i < 3000; i++)
        edits_between(random_list(), random_list());
}

TEST(KeyedDiff, FindsADuplicateKey) {
    EXPECT_EQ(find_duplicate_key(rows_from("abc")), -1);
    EXPECT_EQ(find_duplicate_key(rows_from("abcB")), 3);
}

} // namespace
} // namespace trickle::core
