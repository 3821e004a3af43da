// How far a log has been written, for the destinations that cannot ask their store.
#pragma once

#include "destinations/adapter.hpp"

#include <algorithm>
#include <tuple>

namespace trickle::destination {

using Records = std::span<const TrickleRecord>;

/// The last record that was sent. A batch comes again after a failure or a rejection, and this tells what is new in it.
class Progress {
  public:
    Progress() = default;
    Progress(const TrickleBatch &batch, const TrickleRecord &last) : seed_(batch.seed), last_(rank(last)) {}

    /// How many of the batch's `records`, from the first, it covers.
    std::size_t covered(const TrickleBatch &batch, Records records) const {
        if (batch.is_repair || batch.seed != seed_)
            return 0;
        return std::ranges::upper_bound(records, last_, {}, rank) - records.begin();
    }

  private:
    using Rank = std::tuple<std::int64_t, std::int64_t, std::int32_t, bool>;

    /// A record that has come to end its transaction, because the rest is in quarantine, is new again.
    static Rank rank(const TrickleRecord &record) {
        return {record.position, record.ordinal, record.part, (record.flags & TRICKLE_RECORD_ENDS_TRANSACTION) != 0};
    }

    std::int64_t seed_ = -1;
    Rank last_;
};

} // namespace trickle::destination
