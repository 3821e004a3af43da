// How far a consumer has read: a snapshot, plus a position inside the transaction that took it.
#pragma once

#include "core/memory.hpp"

#include <cstdint>
#include <span>
#include <string_view>

namespace trickle::core {

/// A 64-bit top-level transaction id. Zero is no transaction.
using Xid = std::uint64_t;

struct Frontier {
    /// Every transaction below this had ended, except those in `running`.
    Xid xmax = 0;
    /// Sorted, distinct and below `xmax`. It holds `own_xid` too if that is below `xmax`.
    std::span<const Xid> running;
    /// Of this transaction, the batches numbered up to `own_flush` are covered.
    Xid own_xid = 0;
    std::uint64_t own_flush = 0;

    /// Whether the transaction had ended.
    bool sees(Xid xid) const noexcept;
    bool covers(Xid xid, std::uint64_t flush) const noexcept;
    /// Whether this sees every transaction that `other` sees.
    bool sees_all_of(const Frontier &other) const noexcept;
    /// Whether this covers every batch that `other` covers.
    bool includes(const Frontier &other) const noexcept;
};

struct XidRange {
    Xid first;
    Xid last;
};

/// Disjoint, ascending ranges that hold every batch which `to` covers and `from` does not.
/// The own transaction of `from` has one to itself.
std::span<const XidRange> candidates(const Frontier &from, const Frontier &to, Memory &memory);

/// A frontier that covers only what both cover.
Frontier meet(const Frontier &a, const Frontier &b, Memory &memory);

std::string_view encode(const Frontier &frontier, Memory &memory);
bool is_encoded_frontier(std::string_view bytes) noexcept;
/// Throws unless `is_encoded_frontier`.
Frontier decode_frontier(std::string_view bytes, Memory &memory);

} // namespace trickle::core
