#include "core/changes/zset.hpp"

#include <algorithm>

namespace trickle::core {

namespace {
constexpr std::size_t first_slot_count = 64;
constexpr std::size_t max_block_size = 1 << 16;
} // namespace

ZSet::ZSet(Memory &memory) : memory_(memory), entries_(&memory), slots_(first_slot_count, 0, &memory) {}

void ZSet::add(std::string_view row, std::uint32_t hash, std::int64_t weight) {
    std::size_t mask = slots_.size() - 1;
    std::size_t slot = hash & mask;
    for (; slots_[slot] != 0; slot = (slot + 1) & mask) {
        Entry &entry = entries_[slots_[slot] - 1];
        if (entry.hash == hash && row == std::string_view(entry.row, entry.size)) {
            entry.weight += weight;
            return;
        }
    }
    entries_.push_back({keep(row), weight, static_cast<std::uint32_t>(row.size()), hash});
    slots_[slot] = entries_.size();
    if (entries_.size() * 2 > slots_.size())
        grow_slots();
}

void ZSet::finish() noexcept {
    auto cancelled = [](const Entry &entry) { return entry.weight == 0; };
    entries_.erase(std::remove_if(entries_.begin(), entries_.end(), cancelled), entries_.end());
}

void ZSet::grow_slots() {
    slots_.assign(slots_.size() * 4, 0);
    std::size_t mask = slots_.size() - 1;
    for (std::size_t i = 0; i < entries_.size(); i++) {
        std::size_t slot = entries_[i].hash & mask;
        while (slots_[slot] != 0)
            slot = (slot + 1) & mask;
        slots_[slot] = i + 1;
    }
}

char *ZSet::keep(std::string_view row) {
    std::size_t padded = (row.size() + 7) / 8 * 8;
    if (padded > free_room_.size()) {
        block_size_ = std::min(block_size_ * 2, max_block_size);
        std::size_t size = std::max(block_size_, padded);
        free_room_ = {static_cast<char *>(memory_.allocate(size, 8)), size};
    }
    char *kept = free_room_.data();
    std::copy(row.begin(), row.end(), kept);
    free_room_ = free_room_.subspan(padded);
    return kept;
}

} // namespace trickle::core
