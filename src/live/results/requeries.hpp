// The kinds of requery, and how many of each there have been.
#pragma once

#include "pg/values/values.hpp"
#include "pg/catalog/columns.hpp"

namespace trickle::live {

/// All but the first are the reasons for a full one. Counts are stored in this order.
enum class Requery {
    ByKey,
    NewSubscription,
    /// To a query that is not a graph query, and so has no other kind.
    Change,
    Removal,
    LeftPredicate,
    WorseRank,
    UncertainCoverage,
    TwoPhaseCommit,
    ResourceLimit,
    Repair,
};

class RequeryCounts {
  public:
    static RequeryCounts from(Datum array);
    Datum datum() const;

    int64 &operator[](Requery kind) { return counts_[static_cast<int>(kind)]; }
    bool operator==(const RequeryCounts &) const = default;
    bool empty() const { return *this == RequeryCounts(); }

  private:
    std::array<int64, static_cast<int>(Requery::Repair) + 1> counts_ = {};
};

} // namespace trickle::live

template <>
struct trickle::pg::Stored<trickle::live::RequeryCounts> {
    static constexpr Oid type = INT8ARRAYOID;
    static live::RequeryCounts from(Datum value) { return live::RequeryCounts::from(value); }
    static NullableValue to(const live::RequeryCounts &counts) { return counts.datum(); }
};
