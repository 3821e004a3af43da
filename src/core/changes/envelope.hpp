// The stored form of consecutive transactions of a stream, in the machine's byte order. It says where their changes
// are in the feed, and holds none of them:
//
//   envelope = checksum, format version, count, then for each transaction a TransactionHead and its Parts
#pragma once

#include "core/changes/frontier.hpp"

namespace trickle::core {

inline constexpr std::uint32_t envelope_format_version = 1;

/// The changes to one source in one of a transaction's runs.
struct RunPlace {
    std::uint64_t run;
    std::uint32_t source;
    std::uint32_t changes;

    bool operator==(const RunPlace &) const = default;
};

struct TransactionHead {
    Xid xid;
    std::uint64_t commit_lsn;
    std::int64_t committed_at;
    /// What its batches take in the feed.
    std::int64_t bytes;

    bool operator==(const TransactionHead &) const = default;
};

struct Transaction {
    TransactionHead head;
    /// In order of run.
    std::span<const RunPlace> places;

    std::int64_t changes() const noexcept;
    std::size_t stored_size() const noexcept;
};

/// `address` tells this envelope from any other: it is in the checksum.
std::string_view seal_envelope(std::span<const Transaction> transactions, std::uint64_t address, Memory &memory);
/// Throws if the bytes are not a sound envelope for this address.
std::span<const Transaction> open_envelope(std::string_view bytes, std::uint64_t address, Memory &memory);

} // namespace trickle::core
