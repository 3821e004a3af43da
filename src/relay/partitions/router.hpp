// Which changes belong to the partitions that a reader has.
//
// All of a group's readers go through the same transactions. The first to read one notes in shared memory which
// partitions it has changes for, so that the others pass it without fetching it.
#pragma once

#include "relay/groups/checkpoint.hpp"

namespace trickle::relay {

void request_route_memory();

class Router {
  public:
    explicit Router(const Standing &standing);

    bool is_partitioned() const { return !passed_.empty(); }
    bool has_all() const { return has_all_; }

    /// The changes that follow are at this position.
    void enter(int64 position) {
        position_ = position;
        touched_ = 0;
    }
    /// Whether a change with this hash of its partition columns is for the reader. One with none is for all.
    bool wants(std::optional<uint64> hash) {
        if (!is_partitioned())
            return true;
        int number = static_cast<int>(hash.value_or(0) % passed_.size());
        touched_ |= hash ? bit_of(number) : ~uint64{0};
        return !hash || position_ > passed_[number];
    }

    /// Whether the transaction at that position is known to have nothing for the reader.
    bool can_skip(core::Xid xid) const;
    /// Once wants() has been asked about all its changes.
    void remember(core::Xid xid) const;

  private:
    static uint64 bit_of(int number) { return uint64{1} << number % 64; }
    uint64 tag_of(core::Xid xid) const;

    /// For each partition, the position up to which the reader gets nothing of it.
    pg::Vector<int64> passed_;
    /// The bits of the reader's partitions, and of those that the position has had changes for.
    uint64 own_ = 0;
    uint64 touched_ = 0;
    /// Of all that decides a change's partition.
    uint64 layout_ = 0;
    int64 position_ = 0;
    bool has_all_ = true;
};

} // namespace trickle::relay
