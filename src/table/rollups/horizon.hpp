// A `frozen` condition, taken apart: a key of the table's columns, and a bound that rises with the clock.
#pragma once

#include "pg/trees/formula.hpp"
#include "plan/division/cut.hpp"

namespace trickle::table {

struct NamedColumns {
    pg::Vector<const char *> names;
    pg::Vector<pg::ColumnType> types;

    static NamedColumns of(Oid table);
    /// The query's types. The names are the table's, which a user may have changed, unless it has other columns.
    static NamedColumns of(Oid table, const Query *query);
};

/// A user's text as a condition on a row of these columns, which its Vars count from 1.
Node *parse_condition(const char *text, const NamedColumns &columns);
const char *expression_text(Node *expression, Oid table);
/// The text of a condition on the table, after one of its columns has got another name.
const char *with_column_renamed(const char *condition, Oid table, const char *from, const char *to);

/// key < bound, or another test by the key's own order.
struct Horizon {
    Node *key;
    /// It has no column.
    Node *bound;
    int16 strategy;

    /// Empty if the condition is no such test.
    static std::optional<Horizon> in(Node *condition);
    plan::Scale scale() const { return plan::Scale(pg::ColumnType::of(key)); }
};

/// Raises unless a row that meets the condition goes on meeting it.
Horizon parse_horizon(const char *text, const NamedColumns &columns);

/// Where a horizon of < or <= is at any time.
class Boundary {
  public:
    /// With plan::Division::floor, it moves only when it passes a value that a key can have.
    explicit Boundary(const Horizon &horizon, Node *floor = nullptr);

    plan::Cut at(TimestampTz time) const;

  private:
    Boundary(const Horizon &horizon, Node *bound, Node *nearest);

    plan::Scale scale_;
    pg::Formula nearest_;
    pg::Formula is_past_;
};

/// In a form that reads back the same under any settings.
const char *portable_value(Datum value, Oid type);

} // namespace trickle::table
