#include "core/changes/envelope.hpp"

#include "core/hash.hpp"
#include "support.hpp"

#include <cstring>

namespace trickle::core {
namespace {

constexpr std::uint64_t address = 42;
const std::vector<RunPlace> places = {{1, 16384, 10}, {1, 16390, 1}, {2, 16384, 5}};
const std::vector<Transaction> transactions = {
    {{700, 1000, 5, 90}, places}, {{0, 1001, 6, 0}, {}}, {{699, 1002, 7, 30}, std::span(places).first(1)}};

class Envelope : public testing::Test {
  protected:
    std::string refusal(const std::string &bytes, std::uint64_t at = address) {
        return sqlstate_of([&] { open_envelope(bytes, at, arena); });
    }

    static std::string resealed(std::string bytes) {
        std::uint64_t checksum = hash_bytes(std::string_view(bytes).substr(sizeof checksum), address);
        std::memcpy(bytes.data(), &checksum, sizeof checksum);
        return bytes;
    }

    Arena arena;
    std::string sealed{seal_envelope(transactions, address, arena)};
};

TEST_F(Envelope, KeepsItsTransactions) {
    std::span<const Transaction> opened = open_envelope(sealed, address, arena);
    ASSERT_EQ(opened.size(), transactions.size());
    for (std::size_t i = 0; i < opened.size(); i++) {
        EXPECT_EQ(opened[i].head, transactions[i].head);
        EXPECT_TRUE(std::ranges::equal(opened[i].places, transactions[i].places));
    }
    EXPECT_EQ(opened[0].changes(), 16);
}

TEST_F(Envelope, AnyDamageIsFound) {
    for (std::size_t i = 0; i < sealed.size(); i++) {
        std::string damaged = sealed;
        damaged[i] ^= 1;
        EXPECT_EQ(refusal(damaged), "TK002") << i;
        EXPECT_EQ(refusal(sealed.substr(0, i)), "TK002") << i;
    }
}

TEST_F(Envelope, OneFromAnotherPlaceIsRefused) {
    EXPECT_EQ(refusal(sealed, address + 1), "TK002");
}

TEST_F(Envelope, AnotherVersionOrLengthIsRefusedUnderARightChecksum) {
    EXPECT_EQ(refusal(resealed(sealed)), "");
    EXPECT_EQ(refusal(resealed(sealed + 'x')), "TK002");
    for (std::size_t size = sizeof(std::uint64_t); size < sealed.size(); size++)
        EXPECT_EQ(refusal(resealed(sealed.substr(0, size))), "TK002") << size;
    sealed[sizeof(std::uint64_t)]++;
    EXPECT_EQ(refusal(resealed(sealed)), "TK002");
}

} // namespace
} // namespace trickle::core
