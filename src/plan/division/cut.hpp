// Places and ranges in the order of a key.
#pragma once

#include "pg/trees/expressions.hpp"
#include "pg/values/values.hpp"

namespace trickle::plan {

/// A place between values: just before one, or just past it.
struct Cut {
    /// Empty for the place before all values.
    pg::NullableValue value = {};
    bool is_past = false;
};

struct Range {
    Cut from = {};
    /// Without one it has no end, and nulls are in it too.
    std::optional<Cut> to = {};
};

/// The default order of a type.
class Scale {
  public:
    explicit Scale(pg::ColumnType type);

    pg::ColumnType type() const { return type_; }
    bool is_before(const Cut &a, const Cut &b) const;
    bool is_below(Datum value, const Cut &cut) const { return is_before({value}, cut); }
    Cut least(const Cut &a, const Cut &b) const { return is_before(b, a) ? b : a; }
    Cut greatest(const Cut &a, const Cut &b) const { return is_before(a, b) ? b : a; }
    Cut copy(const Cut &cut) const;

    /// Whether the key is in the range.
    Node *condition(Node *key, const Range &range) const;
    /// The same. If the key rises with one column, as date_trunc('day', at) does, a second condition follows: the range
    /// of that column, which an index or a partition bound can use.
    List *conditions(Node *key, const Range &range) const;

  private:
    Node *comparison(Node *key, int16 strategy, Datum value) const;
    std::optional<Range> range_of_column(Node *key, const Var *column, const Range &range) const;

    pg::ColumnType type_;
    TypeCacheEntry *known_;
};

/// The column that the expression never falls with, but for a change of the time zone's offset. Null if there is none.
const Var *rising_column(Node *expression);

} // namespace trickle::plan
