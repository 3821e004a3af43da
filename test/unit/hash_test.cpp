#include "core/hash.hpp"

#include "support.hpp"

namespace trickle::core {
namespace {

TEST(Hash, IsStillTheOneThatStoredValuesWereMadeWith) {
    EXPECT_EQ(hash_bytes(""), 0x2D06800538D394C2U);
    EXPECT_EQ(hash_bytes("abc"), 0x78AF5F94892F3950U);
}

TEST(Digest, DependsOnOrderAndOnWhereValuesEnd) {
    auto digest = [](std::string_view first, std::string_view second) {
        Digest both;
        both.add(first);
        both.add(second);
        return both.value();
    };
    EXPECT_NE(digest("ab", "c"), digest("c", "ab"));
    EXPECT_NE(digest("ab", "c"), digest("a", "bc"));
}

} // namespace
} // namespace trickle::core
