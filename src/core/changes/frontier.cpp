#include "core/changes/frontier.hpp"

#include "core/error.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

namespace trickle::core {

namespace {
/// The stored form is xmax, own xid and own flush, then the running transactions.
constexpr std::size_t fixed_words = 3;
} // namespace

bool Frontier::sees(Xid xid) const noexcept {
    return xid < xmax && !std::binary_search(running.begin(), running.end(), xid);
}

bool Frontier::covers(Xid xid, std::uint64_t flush) const noexcept {
    return xid == own_xid ? flush <= own_flush : sees(xid);
}

bool Frontier::sees_all_of(const Frontier &other) const noexcept {
    if (other.xmax > xmax) {
        auto unseen = other.running.end() - std::lower_bound(other.running.begin(), other.running.end(), xmax);
        if (static_cast<Xid>(unseen) != other.xmax - xmax)
            return false;
    }
    return std::none_of(running.begin(), running.end(), [&](Xid xid) { return other.sees(xid); });
}

bool Frontier::includes(const Frontier &other) const noexcept {
    return sees_all_of(other) && (other.own_flush == 0 || covers(other.own_xid, other.own_flush));
}

std::span<const XidRange> candidates(const Frontier &from, const Frontier &to, Memory &memory) {
    auto ranges = allocate<XidRange>(memory, from.running.size() + to.running.size() + 4);
    std::size_t count = 0;
    auto add = [&](Xid first, Xid end) {
        for (Xid cut : {from.own_xid, from.own_xid + 1, end})
            if (first < cut && cut <= end)
                ranges[count++] = {std::exchange(first, cut), cut - 1};
    };
    for (Xid xid : from.running)
        if (to.sees(xid) || xid == to.own_xid)
            add(xid, xid + 1);

    // Step around what is still running: a huge open transaction must cost other refreshes nothing.
    Xid first = from.xmax;
    for (Xid xid : to.running)
        if (xid >= first && xid != to.own_xid) {
            add(first, xid);
            first = xid + 1;
        }
    add(first, to.xmax);
    if (to.own_xid >= std::max(from.xmax, to.xmax))
        add(to.own_xid, to.own_xid + 1);
    return ranges.first(count);
}

Frontier meet(const Frontier &a, const Frontier &b, Memory &memory) {
    Frontier both;
    both.xmax = std::min(a.xmax, b.xmax);
    auto running = allocate<Xid>(memory, a.running.size() + b.running.size());
    auto end = std::set_union(a.running.begin(), a.running.end(), b.running.begin(), b.running.end(), running.begin());
    both.running = {running.begin(), std::lower_bound(running.begin(), end, both.xmax)};

    auto keep_own = [&](const Frontier &one, const Frontier &other) {
        if (one.own_flush > 0 && other.covers(one.own_xid, one.own_flush)) {
            both.own_xid = one.own_xid;
            both.own_flush = one.own_flush;
        }
    };
    keep_own(a, b);
    keep_own(b, a);
    return both;
}

std::string_view encode(const Frontier &frontier, Memory &memory) {
    auto words = allocate<std::uint64_t>(memory, fixed_words + frontier.running.size());
    words[0] = frontier.xmax;
    words[1] = frontier.own_xid;
    words[2] = frontier.own_flush;
    std::copy(frontier.running.begin(), frontier.running.end(), words.begin() + fixed_words);
    return {reinterpret_cast<const char *>(words.data()), words.size_bytes()};
}

bool is_encoded_frontier(std::string_view bytes) noexcept {
    return bytes.size() % sizeof(Xid) == 0 && bytes.size() >= fixed_words * sizeof(Xid);
}

Frontier decode_frontier(std::string_view bytes, Memory &memory) {
    if (!is_encoded_frontier(bytes))
        throw Error("TK002", "stored frontier is corrupt", "Call trickle.repair_stream_table().");
    auto words = allocate<std::uint64_t>(memory, bytes.size() / sizeof(Xid));
    std::memcpy(words.data(), bytes.data(), bytes.size());
    return {.xmax = words[0], .running = words.subspan(fixed_words), .own_xid = words[1], .own_flush = words[2]};
}

} // namespace trickle::core
