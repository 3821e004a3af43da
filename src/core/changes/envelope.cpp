#include "core/changes/envelope.hpp"

#include "core/error.hpp"
#include "core/hash.hpp"

#include <algorithm>
#include <cstring>

namespace trickle::core {

namespace {

struct Header {
    std::uint64_t checksum;
    std::uint32_t format_version;
    std::uint32_t count;
};

using PlaceCount = std::uint32_t;

std::uint64_t checksum_of(std::string_view envelope, std::uint64_t address) {
    return hash_bytes(envelope.substr(sizeof(Header::checksum)), address);
}

[[noreturn]] void corrupt_envelope(const char *problem) {
    throw Error("TK002", std::string("transaction envelope is corrupt: ") + problem,
                "Call trickle.reset_group() to start the group again from a snapshot.");
}

void take(std::string_view &rest, void *into, std::size_t size) {
    if (size > rest.size())
        corrupt_envelope("it ends early");
    std::copy_n(rest.data(), size, static_cast<char *>(into));
    rest.remove_prefix(size);
}

} // namespace

std::int64_t Transaction::changes() const noexcept {
    std::int64_t total = 0;
    for (const RunPlace &part : places)
        total += part.changes;
    return total;
}

std::size_t Transaction::stored_size() const noexcept {
    return sizeof head + sizeof(PlaceCount) + places.size_bytes();
}

std::string_view seal_envelope(std::span<const Transaction> transactions, std::uint64_t address, Memory &memory) {
    std::size_t size = sizeof(Header);
    for (const Transaction &transaction : transactions)
        size += transaction.stored_size();
    std::span<char> bytes = allocate<char>(memory, size);
    char *out = bytes.data();
    auto put = [&](std::string_view piece) { out = std::copy(piece.begin(), piece.end(), out); };
    put(bytes_of(Header{0, envelope_format_version, static_cast<std::uint32_t>(transactions.size())}));
    for (const Transaction &transaction : transactions) {
        put(bytes_of(transaction.head));
        put(bytes_of(static_cast<PlaceCount>(transaction.places.size())));
        put({reinterpret_cast<const char *>(transaction.places.data()), transaction.places.size_bytes()});
    }
    std::string_view envelope(bytes.data(), size);
    std::uint64_t checksum = checksum_of(envelope, address);
    std::memcpy(bytes.data(), &checksum, sizeof checksum);
    return envelope;
}

std::span<const Transaction> open_envelope(std::string_view bytes, std::uint64_t address, Memory &memory) {
    std::string_view rest = bytes;
    Header header{};
    take(rest, &header, sizeof header);
    if (header.checksum != checksum_of(bytes, address))
        corrupt_envelope("wrong checksum");
    if (header.format_version != envelope_format_version)
        corrupt_envelope("unknown format version");
    if (header.count > rest.size() / sizeof(TransactionHead))
        corrupt_envelope("it ends early");

    std::span<Transaction> transactions = allocate<Transaction>(memory, header.count);
    std::span<RunPlace> room = allocate<RunPlace>(memory, rest.size() / sizeof(RunPlace));
    for (Transaction &transaction : transactions) {
        PlaceCount count = 0;
        take(rest, &transaction.head, sizeof transaction.head);
        take(rest, &count, sizeof count);
        take(rest, room.data(), count * sizeof(RunPlace));
        transaction.places = room.first(count);
        room = room.subspan(count);
    }
    if (!rest.empty())
        corrupt_envelope("it is too long");
    return transactions;
}

} // namespace trickle::core
